"""An optimizer's state dict in torch's form, and the head's place in it."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from pyshard.checkpoint.io.arrays import LazyArray
from pyshard.checkpoint.io.tree import updated

# How an optimizer refers to a parameter: by index in torch, and by name in DCP and PLSC.
Parameter = Any
Group = dict[str, Any]
Entry = dict[str, Any]
Shape = tuple[int, ...]

# In our own head's state dict and optimizer state: the classes of one rank of one world size.
OWN_CLASSES = "_shard"
_SETTINGS = ("lr", "momentum", "dampening", "nesterov", "weight_decay", "betas", "eps")


def our_name(torch_name: str) -> str:
    return "momentum" if torch_name == "momentum_buffer" else torch_name


def torch_name(name: str) -> str:
    return "momentum_buffer" if name == "momentum" else name


def is_matrix(value: Any) -> bool:
    return isinstance(value, LazyArray) and len(value.shape) == 2


def is_optimizer(tree: Any) -> bool:
    """Whether a tree is an optimizer's state dict in torch's form."""
    if not isinstance(tree, dict):
        return False
    entries, groups = tree.get("state"), tree.get("param_groups")
    if not isinstance(entries, dict) or not isinstance(groups, list | tuple):
        return False
    if not all(isinstance(each, dict) for each in (*entries.values(), *groups)):
        return False
    lists = [group.get("params") for group in groups]
    if not all(isinstance(each, list | tuple) for each in lists):
        return False
    return all(type(parameter) in (int, str) for each in lists for parameter in each)


def step_count(value: Any) -> int | None:
    """Read a step count, which is an int in PLSC and torch 1.11, and a tensor in later torch."""
    if isinstance(value, LazyArray) and value.nbytes == value.dtype.itemsize:
        value = value.load().item()
    return int(value) if type(value) in (int, float) and abs(value) < 2**63 else None


def plain_settings(group: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of a group's settings that mean the same in every framework."""
    settings = {}
    for name in _SETTINGS:
        if type(group.get(name)) in (bool, int, float, tuple, list):
            settings[name] = group[name]
    return settings


@dataclass(frozen=True, kw_only=True)
class HeadState:
    """What an optimizer held for one head, under the optimizer's own names."""

    per_class: dict[str, Any]
    others: Entry
    # Empty if the head was in no group.
    group: Group

    @property
    def step(self) -> int | None:
        return step_count(self.others.get("step"))

    @property
    def settings(self) -> dict[str, Any]:
        return plain_settings(self.group)


@dataclass(frozen=True)
class OptimizerState:
    """An immutable view of an optimizer's state dict. Each change returns a new view."""

    tree: dict[str, Any]

    @staticmethod
    def of(entries: dict[Parameter, Entry], groups: list[Group]) -> "OptimizerState":
        return OptimizerState({"state": entries, "param_groups": groups})

    @property
    def entries(self) -> dict[Parameter, Entry]:
        entries: dict[Parameter, Entry] = self.tree["state"]
        return entries

    @property
    def groups(self) -> list[Group]:
        groups: list[Group] = self.tree["param_groups"]
        return groups

    @property
    def parameters(self) -> list[Parameter]:
        return [parameter for group in self.groups for parameter in group["params"]]

    def group_of(self, parameter: Parameter) -> Group:
        """Return the parameter's group, or an empty dict if it is in none."""
        for group in self.groups:
            if parameter in group["params"]:
                return group
        return {}

    def alone_in_last_group(self) -> Parameter | None:
        """Return the last group's only parameter, which is where most trainers put the head."""
        parameters = self.groups[-1]["params"]
        return parameters[0] if len(parameters) == 1 else None

    def _shapes(self, parameter: Parameter) -> set[Shape]:
        """Return the shapes of a parameter's state, without its step count."""
        values = self.entries.get(parameter, {}).values()
        return {value.shape for value in values if isinstance(value, LazyArray) and value.shape}

    def shaped(self, shape: Shape) -> list[Parameter]:
        """Return the parameters that have state of this shape."""
        return [parameter for parameter in self.parameters if shape in self._shapes(parameter)]

    def find_head(self, shape: Shape, backbone: Collection[Shape]) -> Parameter | None:
        """Return the only parameter with state of the centres' shape, or else the stock one.

        `backbone` has the shapes of the other parameters.
        """
        shaped = self.shaped(shape)
        if len(shaped) == 1 and shape not in backbone:
            return shaped[0]
        last = self.alone_in_last_group() if self.groups else None
        # A sampled head's state has fewer rows, and a factored one has a single column.
        return last if all(each[1:] in (shape[1:], (1,)) for each in self._shapes(last)) else None

    def take_head(
        self, parameter: Parameter, is_per_class: Callable[[Any], bool] = is_matrix
    ) -> tuple["OptimizerState", HeadState]:
        """Split off the head's per-class state. Its place, settings and step count stay."""
        per_class, others = {}, {}
        for name, value in self.entries.get(parameter, {}).items():
            if is_per_class(value):
                per_class[name] = value
            elif name != OWN_CLASSES:
                others[name] = value
        head = HeadState(per_class=per_class, others=others, group=self.group_of(parameter))
        return self.with_entry(parameter, others) if per_class else self, head

    def put_head(self, parameter: Parameter, per_class: Mapping[str, Any]) -> "OptimizerState":
        """Put any rank's per-class state back. This is the reverse of `take_head`."""
        if not per_class:
            return self
        return self.with_entry(parameter, {**self.entries.get(parameter, {}), **per_class})

    def with_entry(self, parameter: Parameter, entry: Entry) -> "OptimizerState":
        return self._with(updated(self.entries, {parameter: entry}), self.groups)

    def with_group(self, settings: Group, parameters: Iterable[Parameter]) -> "OptimizerState":
        """Append a parameter group."""
        return self._with(self.entries, [*self.groups, {**settings, "params": list(parameters)}])

    def with_parameter_in_first_group(self, parameter: Parameter) -> "OptimizerState":
        first, *others = self.groups
        first = {**first, "params": [*first["params"], parameter]}
        return self._with(self.entries, [first, *others])

    def without_entries(self, parameters: Collection[Parameter]) -> "OptimizerState":
        """Drop these parameters' state. They stay in their groups, and start afresh."""
        entries = {key: entry for key, entry in self.entries.items() if key not in parameters}
        return self._with(entries, self.groups)

    def without(self, parameters: Collection[Parameter]) -> "OptimizerState":
        """Drop these parameters, and the groups that held only them."""
        groups = []
        for group in self.groups:
            kept = [parameter for parameter in group["params"] if parameter not in parameters]
            if kept or not group["params"]:
                groups.append({**group, "params": kept})
        return self._with(self.without_entries(parameters).entries, groups)

    def without_empty_groups(self) -> "OptimizerState":
        return self._with(self.entries, [group for group in self.groups if group["params"]])

    def renamed(self, names: Mapping[Parameter, Parameter]) -> "OptimizerState":
        """Rename every parameter that is in a group, and drop the entries of any others."""
        entries = {new: self.entries[old] for old, new in names.items() if old in self.entries}
        groups = []
        for group in self.groups:
            groups.append({**group, "params": [names[old] for old in group["params"]]})
        return self._with(entries, groups)

    def renumbered(self) -> "OptimizerState":
        """Number the parameters as torch does: from 0, through the groups."""
        return self.renamed({old: index for index, old in enumerate(self.parameters)})

    def _with(self, entries: dict[Parameter, Entry], groups: list[Group]) -> "OptimizerState":
        return OptimizerState(updated(self.tree, {"state": entries, "param_groups": groups}))
