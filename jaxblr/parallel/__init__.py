"""Work that is larger than one device: chunks, many devices and many hosts."""

from jaxblr.parallel.datasets import map_datasets
from jaxblr.parallel.groups import compress_groups, update_groups
from jaxblr.parallel.rows import compress_chunks

__all__ = ["compress_chunks", "compress_groups", "map_datasets", "update_groups"]
