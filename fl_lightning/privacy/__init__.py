"""Secure aggregation and DP-SGD. Only `dp_sgd` and `accountant` need torch."""
