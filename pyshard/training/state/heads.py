"""What a head has besides its centres: its settings, and its margin's statistics."""

from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor

from pyshard.checkpoint.contents import BUFFER, Head, is_extra
from pyshard.checkpoint.streaming.lazy import Slice
from pyshard.checkpoint.streaming.reader import Reader
from pyshard.errors import listed, warn
from pyshard.training.head import PartialFC, resumable_state
from pyshard.training.state.trees import materialise, read_tensor

_PLAIN = (bool, int, float, str)


def settings_of(head: PartialFC) -> dict[str, Any]:
    """What decides its loss, and is chosen by the user's code and not by the checkpoint."""
    # ArcFace and CosFace are CombinedMargin with particular numbers.
    kind = next(kind for kind in type(head.margin).__mro__ if "forward" in vars(kind))
    settings = {"sample_rate": float(head.sample_rate), "margin": kind.__name__}
    for name, value in vars(head.margin).items():
        if type(value) in _PLAIN and not name.startswith("_") and name != "training":
            settings[f"margin.{name}"] = value
    return settings


def warn_of_other_settings(name: str, head: PartialFC, saved: Mapping[str, Any]) -> None:
    own = settings_of(head)
    names = [key for key in own if type(saved.get(key)) in _PLAIN and saved[key] != own[key]]
    if "margin" in names:  # Then its numbers mean other things.
        names = [key for key in names if not key.startswith("margin.")]
    if names:
        changes = listed(f"{key} was {saved[key]} and is now {own[key]}" for key in names)
        warn(
            f"The head {name!r} is not set up as it was when it was saved: {changes}. Training "
            "goes on with the new settings."
        )


def load_buffers(head: PartialFC, buffers: Mapping[str, Any]) -> None:
    own = resumable_state(head)
    del own["weight"]
    state, unused = {}, []
    for name, value in materialise(dict(buffers)).items():
        key = _own_key(str(name), buffers, own)
        if key is not None and not isinstance(own[key], Tensor):
            state[key] = value
        elif key is not None and isinstance(value, Tensor) and value.numel() == own[key].numel():
            state[key] = value.reshape(own[key].shape)
        else:
            unused.append(name)
    if unused:
        warn(f"The head has no place for these, which are left out: {listed(unused)}.")
    head.load_state_dict(state, strict=False)


def load_extras(head: PartialFC, stored: Head, reader: Reader) -> None:
    """A fork's other per-class tensors, into buffers of the same name and a fitting shape."""
    own = resumable_state(head)
    unused = []
    for name, array in stored.tensors.items():
        if not is_extra(name):
            continue
        key = _own_key(name.removeprefix(BUFFER), [name], own) if name.startswith(BUFFER) else None
        live = own.get(key or "")
        rows = Slice(array, head.partition.range(head.rank))
        fitting = [each for each in (rows, array) if each.shape == getattr(live, "shape", None)]
        if isinstance(live, Tensor) and fitting:
            live.copy_(read_tensor(fitting[0], reader))
        else:
            unused.append(name)
    if unused:
        warn(f"The head has no place for these, which are left out: {listed(unused)}.")


def _own_key(name: str, stored: Collection[Any], own: Collection[str]) -> str | None:
    """Other trainers keep a margin's statistics in the head itself, or in a module of any name."""
    if name in own:
        return name
    leaf = _leaf(name)
    places = [key for key in own if key.startswith("margin.") and _leaf(key) == leaf]
    rivals = [other for other in stored if _leaf(str(other)) == leaf]
    return places[0] if len(places) == len(rivals) == 1 else None


def _leaf(name: str) -> str:
    return name.rpartition(".")[2]
