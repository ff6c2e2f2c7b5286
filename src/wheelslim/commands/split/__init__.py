"""The `split` command, which divides the GPU code of a wheel among several wheels.

By default each wheel becomes a *host wheel*, which keeps its name, and *add-ons*, which hold the
GPU code. Each slice of code gets a *pack label* such as sm90, and each label has one add-on
project. A *pack* is the file in an add-on that holds the slices of one library. A *joiner* is a
small library in the host wheel that rebuilds the fatbins from the installed packs at load time. An
add-on that is over the size limit is cut into *parts*, each of which is a project of its own.

Start with `command.py`, and then `addons.py`, which runs that kind of split. `projects.py` names
the add-ons. `hosts.py`, `packs.py` and `addon_wheels.py` build the files, and `release.py` and
`upload.py` make the report. `whole_wheels.py` is for the other values of --naming.
"""
