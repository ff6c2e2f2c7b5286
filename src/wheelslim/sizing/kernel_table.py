"""Kernels by size, by template, and by how often they are repeated."""

from __future__ import annotations

from collections import Counter, defaultdict

from wheelslim.formats.kernels import demangle, template_of
from wheelslim.inventory.inventory import Inventory
from wheelslim.reports.show import Duplicate, Kernel, KernelTable, Template
from wheelslim.sizing.estimates import Estimates


def kernel_table(inventory: Inventory, estimates: Estimates) -> KernelTable:
    """Total the kernels of estimates that were made with them."""
    sizes, zipped = Counter[str](), Counter[str]()
    targets = defaultdict(set)
    duplicates = []
    for library in inventory.libraries:
        # Static kernels are mangled differently in each object, so compare demangled names.
        # An object and the link made from it are not copies of each other.
        copies = defaultdict(list)
        for located, slice_ in library.slices():
            cost = estimates.slices[slice_]
            code, is_object = sum(cost.kernels.values()), located.role == "object"
            for name, size in cost.kernels.items():
                share = int(cost.zipped * (1 - cost.debug_share)) * size // code
                sizes[name] += size
                zipped[name] += share
                targets[name].add(slice_.target)
                copies[demangle(name), is_object, slice_.target].append((size, share))
        wasted = defaultdict(list)
        for (name, _, _), found in copies.items():
            if len(found) > 1:
                wasted[name].append(sorted(found)[:-1])
        duplicates += [
            Duplicate(
                name,
                library.name,
                1 + max(map(len, groups)),
                sum(size for group in groups for size, _ in group),
                sum(share for group in groups for _, share in group),
            )
            for name, groups in wasted.items()
        ]
    kernels = [
        Kernel(
            demangle(name),
            name,
            template_of(name),
            size,
            zipped[name],
            tuple(map(str, sorted(filter(None, targets[name])))),
        )
        for name, size in sizes.most_common()
    ]
    families = defaultdict(list)
    for kernel in kernels:
        families[kernel.template].append(kernel)
    templates = [
        Template(
            name,
            len({k.name for k in family}),
            sum(k.size for k in family),
            sum(k.zipped for k in family),
        )
        for name, family in families.items()
    ]
    return KernelTable(
        tuple(kernels),
        tuple(sorted(templates, key=lambda template: -template.size)),
        tuple(sorted(duplicates, key=lambda duplicate: -duplicate.wasted)),
    )
