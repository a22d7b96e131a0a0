"""A file from no trainer that we know: its centres, what belongs to them, and the rest."""

import re
from typing import Any

from pyshard.checkpoint import containers
from pyshard.checkpoint.contents import STANDARD_TENSORS, STATISTICS, is_extra
from pyshard.checkpoint.formats.common import keys
from pyshard.checkpoint.optimizer_state import our_name
from pyshard.checkpoint.streaming.source import SourceFile
from pyshard.errors import ambiguous, listed

# What may lie beside the centres, by the end of its name.
_BESIDE = {name: name for name in (*STANDARD_TENSORS, "max_exp_avg_sq") if name != "weight"}
_BESIDE |= dict.fromkeys(("momentum_buffer", "mom", "weight_mom", "weight_momentum"), "momentum")
_BESIDE |= {"weight_exp_avg": "exp_avg", "weight_exp_avg_sq": "exp_avg_sq"}
_IN_OPTIMIZER = re.compile(r"((?:.*\.)?state\.\d+)\.(\w+)")


class LooseFile:
    def __init__(self, file: SourceFile) -> None:
        self.file = file
        self.tree = containers.load(file)
        self.arrays = {keys.dotted(path): array for path, array in keys.arrays(self.tree).items()}

    def _obvious_key(self) -> str | None:
        """That of the centres, if they need no option."""
        if "weight" in self.arrays:
            return "weight"
        if len(self.arrays) == 1:
            return next(iter(self.arrays))
        weights = [name for name in self.arrays if name.endswith("weight")]
        key = min(weights, key=len, default=None)
        if key is None:
            return None
        own = {key, *(keys.stem_of(key) + ending for ending in _BESIDE)}
        return key if all(name in own or not a.shape for name, a in self.arrays.items()) else None

    def centres_key(self, key: str | None) -> str:
        if key in self.arrays and key is not None:
            return key
        if (key is None or list(self.arrays) == [""]) and (
            found := self._obvious_key()
        ) is not None:
            return found
        lacking = f", but no {key}" if key else ""
        names = listed(keys.likeliest_first(self.arrays)) or "no tensors"
        raise ambiguous(
            f"{self.file.location} holds {names}{lacking}.", "key", "to name the centres"
        )

    def per_class(self, key: str, class_axis: int) -> dict[str, str]:
        """The paths of the centres and of what belongs to them, by their names in a Head."""
        centres, stem = self.arrays[key], keys.stem_of(key)
        paths = {"weight": key}
        for ending, name in _BESIDE.items():
            shape = (centres.shape[class_axis],) if name.startswith("bias") else centres.shape
            for path in (stem + ending, f"{key}_{ending}"):
                # Under our own names, a tensor that does not fit shows a damaged file.
                is_ours = key == "weight" and path in STANDARD_TENSORS
                if path not in self.arrays or path in paths.values():
                    continue
                if is_ours or self.arrays[path].shape == shape:
                    paths.setdefault(name, path)
        if key == "weight" and class_axis == 0:  # As `merge` writes them.
            paths |= {name: name for name in self.arrays if is_extra(name) and self._is_long(name)}
        for name, path in self._optimizer_state(paths).items():
            paths.setdefault(name, path)
        return paths

    def _is_long(self, name: str) -> bool:
        return self.arrays[name].shape[:1] == self.arrays["weight"].shape[:1]

    def _optimizer_state(self, taken: dict[str, str]) -> dict[str, str]:
        """In a torch optimizer, if nothing else in the file has the centres' shape."""
        shape = self.arrays[taken["weight"]].shape
        alike = [path for path, array in self.arrays.items() if array.shape == shape]
        matches = [_IN_OPTIMIZER.fullmatch(path) for path in alike if path not in taken.values()]
        if len({match and match[1] for match in matches}) != 1:
            return {}
        return {our_name(match[2]): match[0] for match in matches if match}

    def step_beside(self, path: str) -> Any:
        """The count of updates that belongs to this tensor of Adam's, or None."""
        wanted = f"{path[: path.rfind('.') + 1]}step"
        return next((n for path, n in keys.nodes(self.tree) if keys.dotted(path) == wanted), None)

    def statistics(self) -> dict[str, str]:
        """The path of each of a margin's statistics that the file has just once, by its name."""
        paths = {}
        for name in STATISTICS:
            found = [path for path in self.arrays if path.rpartition(".")[2] == name]
            if len(found) == 1 and self.arrays[found[0]].shape in ((), (1,)):
                paths[name] = found[0]
        return paths
