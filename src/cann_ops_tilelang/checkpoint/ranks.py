"""The processes that convert one model together."""

import itertools
import json
import os
import warnings
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from torch import distributed

# A rank may wait for all of another's shards. If that one dies, the launcher ends the others.
_PATIENCE = timedelta(days=7)
_LATE = timedelta(minutes=1)
_FAILED = "failed"
_conversions = itertools.count()


class Ranks:
    """They talk through the launcher's store, so the caller's process groups neither matter nor change."""

    def __init__(self, together: bool) -> None:
        self.rank, self.count, self._store = 0, 1, None
        if together:
            store, self.rank, self.count = next(distributed.rendezvous("env://"))
            store.set_timeout(_PATIENCE)
            attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
            self._store = distributed.PrefixStore(f"ops-tilelang/{attempt}/{next(_conversions)}", store)
            self._arrive(self._store)
        self._rounds = itertools.count()

    def gather(self, action: Callable[[], Any]) -> list[Any]:
        """Run `action` on every rank, and return all the results, which are JSON. If one rank fails, all do."""
        if self._store is None:
            return [action()]
        try:
            result = action()
        except Exception as error:
            self._store.set(_FAILED, "")
            self._exchange(self._store, {"error": str(error)})
            raise
        outcomes = self._exchange(self._store, {"result": result})
        for rank, outcome in enumerate(outcomes):
            if "error" in outcome:
                raise RuntimeError(f"rank {rank} failed: {outcome['error']}")
        return [outcome["result"] for outcome in outcomes]

    def first(self, action: Callable[[], Any]) -> Any:
        """Run `action` on rank 0, and return its result on all."""
        return self.gather(action if self.rank == 0 else lambda: None)[0]

    def has_failure(self) -> bool:
        """Tell whether another rank has failed, and waits in `gather` for this one."""
        return self._store is not None and self._store.check([_FAILED])

    def share(self, sizes: dict[str, int]) -> list[str]:
        """Divide work evenly, the same way on every rank, and return this rank's part."""
        loads, own = [0] * self.count, []
        for name in sorted(sizes, key=lambda name: -sizes[name]):
            rank = loads.index(min(loads))
            loads[rank] += sizes[name]
            if rank == self.rank:
                own.append(name)
        return sorted(own)

    def _arrive(self, store: distributed.Store) -> None:
        store.set(f"arrived/{self.rank}", "")
        try:
            store.wait([f"arrived/{rank}" for rank in range(self.count)], _LATE)
        except distributed.DistStoreError:
            warnings.warn(
                f"rank {self.rank} is waiting for the other ranks to make the same call; to convert on one rank alone, "
                "pass distributed=False",
                stacklevel=5,  # the public function's caller
            )

    def _exchange(self, store: distributed.Store, outcome: dict[str, Any]) -> list[dict[str, Any]]:
        number = next(self._rounds)
        keys = [f"{number}/{rank}" for rank in range(self.count)]
        store.set(keys[self.rank], json.dumps(outcome))
        outcomes = [json.loads(store.get(key)) for key in keys]
        # Rank 0 may be the store's host, so it stays until the others have read.
        store.set(f"{keys[self.rank]}/read", "")
        if self.rank == 0:
            store.wait([f"{key}/read" for key in keys])
        return outcomes
