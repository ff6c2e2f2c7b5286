"""Facts about GPUs and drivers, and the rule for which code a GPU loads.

Start with `targets`, which defines a `Gpu` and a `Target` such as sm_90. `table` and `functions`
hold the data. `selection` says which slice of a fatbin or HIP bundle a GPU loads, and `drivers`
says how new the NVIDIA driver has to be. `archlist` parses the lists that options such as --arch
take, and `native` finds the GPUs of this machine.
"""
