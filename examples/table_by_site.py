"""Three sites learn to predict the course of diabetes from a table, and each gets its own score.

python examples/table_by_site.py
"""

import pandas as pd
from sklearn.datasets import load_diabetes

import fl_lightning

patients = load_diabetes(as_frame=True, scaled=False).frame
# The data names no sites, so these differ by their patients' age.
patients["site"] = pd.cut(patients["age"], [0, 42, 56, 99], labels=["north", "east", "south"])
patients.to_csv("patients.csv", index=False)

job = {
    "method.name": "fedavg",
    "model.name": "mlp",
    "data.name": "csv",
    "data.root": "patients.csv",
    "data.target": "target",
    "data.client_column": "site",
    "data.clients": 3,
    "train.rounds": 15,
    "train.lr": 0.05,
    "engine.name": "local",
}
last = fl_lightning.run("digits", job).metrics[-1]
print(f"R² {last['r2']:.2f}, RMSE {last['rmse']:.1f}, at the worst site {last['worst_rmse']:.1f}")
