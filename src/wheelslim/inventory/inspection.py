"""Read an input for the commands that write nothing."""

from __future__ import annotations

from pathlib import Path

from wheelslim.errors import in_wheel
from wheelslim.inventory.device_wheels import join_device_code
from wheelslim.inventory.inventory import Inventory
from wheelslim.inventory.reader import read_inventory
from wheelslim.inventory.sources import open_source
from wheelslim.support.workspace import Workspace


def inspect_input(path: Path, workspace: Workspace, to_edit: bool = False) -> Inventory:
    """The inventory of whatever lies at `path`. `to_edit` is for predicting a repair."""
    with in_wheel(path):
        inventory = read_inventory(open_source(path, workspace), workspace, to_edit)
        return join_device_code(inventory, workspace)
