"""The writer for each kind of container."""

from __future__ import annotations

from wheelslim.gpu.bundle import Bundle
from wheelslim.gpu.bundle_writer import BundleWriter
from wheelslim.gpu.encoding import ContainerWriter
from wheelslim.gpu.fatbin_writer import FatbinWriter
from wheelslim.gpu.model import Container


def writer_for(container: Container) -> ContainerWriter:
    """The writer that can encode this container's slices."""
    return BundleWriter(container) if isinstance(container, Bundle) else FatbinWriter()
