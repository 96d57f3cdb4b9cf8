"""Replicating the driver's store to nodes that do not share its file system."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import ray
from filelock import FileLock
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from reptile.data.store import Store, get_replica_path, is_valid_store
from reptile.distributed.cluster import get_current_node_id
from reptile.errors import RunError
from reptile.system.files import open_atomic

_CHUNK_BYTES = 16 << 20


@dataclass(frozen=True)
class StoreReference:
    """A picklable reference to a store, which can be opened on any node.

    Attributes:
        node_id: The node that has the original file.
        path: The file's path on that node.
        checksum: The store's checksum.
        byte_count: The file's size.
    """

    node_id: str
    path: Path
    checksum: str
    byte_count: int

    @classmethod
    def from_store(cls, store: Store) -> Self:
        """Return a reference to `store`, which is a file on the current node."""
        return cls(get_current_node_id(), store.path, store.checksum, store.path.stat().st_size)

    def open_local_copy(self) -> Store:
        """Open the store on the current node, copying it to the node's cache if necessary.

        Raises:
            RunError: If the file was replaced after this reference was created.
        """
        is_source_node = get_current_node_id() == self.node_id
        path = self.path if is_source_node else self._ensure_replica()
        store = Store.open(path, verify=False)
        if store.checksum != self.checksum:
            raise RunError(f"The store {self.path} was replaced during the run.")
        return store

    def _ensure_replica(self) -> Path:
        replica_path = get_replica_path(self.checksum)
        # One worker on each node copies the file while the others wait.
        with FileLock(replica_path.with_suffix(".lock")):
            if not is_valid_store(replica_path):
                self._copy_file(replica_path)
                Store.open(replica_path)  # Verifies the checksum.
        return replica_path

    def _copy_file(self, target_path: Path) -> None:
        on_source_node = NodeAffinitySchedulingStrategy(self.node_id, soft=False)
        read_chunk = ray.remote(_read_chunk).options(num_cpus=0, scheduling_strategy=on_source_node)
        with open_atomic(target_path) as file:
            for offset in range(0, self.byte_count, _CHUNK_BYTES):
                file.write(ray.get(read_chunk.remote(self.path, offset)))


def _read_chunk(path: Path, offset: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(_CHUNK_BYTES)
