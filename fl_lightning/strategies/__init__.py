"""The server half of each method.

A checkout keeps the modules in the top-level `strategies/`. The wheel puts them beside this file.
"""

from fl_lightning.locations import shipped_folder

__path__ = [str(shipped_folder("strategies"))]
