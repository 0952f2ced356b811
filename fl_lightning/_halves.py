"""Makes `strategies` and `clients` importable as parts of this module.

Users' projects often have their own of those names. Ours never take the names, and have no
`__init__.py`, with which they would win over a user's folder that has none.
"""

from fl_lightning.settings.files import INSTALL_ROOT

__path__ = [str(INSTALL_ROOT)]
