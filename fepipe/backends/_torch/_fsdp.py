"""Shard a model over the ranks with FSDP2, without holding all of it in any rank's own memory."""

import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, update_wrapper

import torch
from torch import distributed, nn

from fepipe._core.cluster import this_rank
from fepipe.backends._protocol import Model, Tensor
from fepipe.backends._registry import get_backend
from fepipe.backends._torch import _shards as shards
from fepipe.backends._torch._block_calls import BlockCalls, traceable_output
from fepipe.backends._torch._internals import has_hooks, nodes_behind
from fepipe.errors import ConfigError

_SMALLEST_ON_DISK = 2**20
# The ids of the shards whose weights the running backward pass has reached on this rank.
_REACHED: set[int] = set()
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_CALLS = "_fepipe_block_calls"


def on_disk(tensor: Tensor) -> Tensor:
    """Return a large tensor's values in a nameless file, whose pages the system may drop."""
    if tensor.nbytes < _SMALLEST_ON_DISK:
        return tensor
    with tempfile.NamedTemporaryFile(prefix="fepipe-weight-") as file:
        mapped = torch.from_file(file.name, shared=True, size=tensor.numel(), dtype=tensor.dtype)
    return mapped.view(tensor.shape).copy_(tensor)


@contextmanager
def building_on_disk() -> Iterator[None]:
    """The model's own code runs as on one process, so it makes the same first weights."""

    def move(layer: nn.Module, name: str, weight: Tensor) -> None:
        if type(weight) is nn.Parameter and weight.is_cpu and weight.layout is torch.strided:
            weight.data = weight.data if weight.is_shared() else on_disk(weight.data)

    with nn.modules.module.register_module_parameter_registration_hook(move):
        yield


def _writes_to_its_input(layer: nn.Module) -> bool:
    """FSDP2 hands a block its input as a view that must not be changed."""
    first = next(layer.children(), None)
    return getattr(layer, "inplace", False) is True if first is None else _writes_to_its_input(first)


def _blocks(layer: nn.Module) -> Iterator[nn.Module]:
    """Yield the outermost members of lists of layers, which are gathered one at a time."""
    for child in layer.children():
        is_list = isinstance(child, nn.ModuleList | nn.ModuleDict)
        if isinstance(layer, _CONTAINERS) and not is_list and not _writes_to_its_input(child):
            yield child
        else:
            yield from _blocks(child)


def _uses(layer: nn.Module) -> Counter[int]:
    return Counter(id(weight) for _, weight in layer.named_parameters(remove_duplicate=False))


def _require_shardable(model: Model) -> None:
    for name, weight in model.named_parameters():
        if shards.is_sharded(weight):
            raise ConfigError(f"{name!r} is also in another model, and --fsdp shards it only once. Join the models.")
        if nn.parameter.is_lazy(weight) or weight.is_meta:
            raise ConfigError(f"--fsdp needs the values of {name!r} when the model is built, and it has none yet.")
        if has_hooks(weight):
            raise ConfigError(f"{name!r} has a gradient hook, which would be lost as --fsdp replaces it by a shard.")
        if not weight.ndim:
            raise ConfigError(f"--fsdp shards a weight's first axis, and {name!r} has none. Give it the shape (1,).")
    for name, layer in model.named_modules():
        if getattr(layer, "sparse", False) is True:
            raise ConfigError(f"--fsdp needs dense gradients. Make {name!r} with sparse=False.")


def _require_one_dtype(title: str, weights: Sequence[Tensor]) -> None:
    if len(dtypes := {str(weight.dtype) for weight in weights if weight.requires_grad}) > 1:
        raise ConfigError(
            f"--fsdp needs one dtype for the weights that train, and {title} has {' and '.join(sorted(dtypes))}. "
            "Cast them to float32, and give build mixed_precision."
        )


def _take_own_rows(model: Model, state: dict[str, object], prefix: str, *_: object) -> None:
    for name, weight in model.named_parameters(prefix.rstrip("."), remove_duplicate=False):
        if name in state:
            state[name] = shards.sharded_like(state[name], weight)


def _follow_gradients(places: dict[int, tuple[nn.Module, str]], *_: object) -> None:
    """While its layer runs, each shard's place holds the gathered weight, which is the same object every time."""
    for key, place in list(places.items()):
        if (gathered := getattr(*place)).requires_grad and not shards.is_sharded(gathered):
            gathered.register_hook(lambda _, key=key: _REACHED.add(key))
            del places[key]


def backward(loss: Tensor, weights: Sequence[Tensor], retain: bool) -> None:
    """Leave no gradient on a weight that no rank has reached, so that an optimizer passes over it."""
    if any(shards.is_sharded(getattr(node, "variable", None)) for node in nodes_behind(loss, set())):
        raise ConfigError(
            "The loss uses a model's weights outside a call of it, where with --fsdp each rank has only a part. "
            "Compute that term in the model's forward, or for a penalty, give the optimizer a weight_decay."
        )
    _REACHED.clear()
    loss.backward(retain_graph=retain)
    reached = torch.tensor([id(weight) in _REACHED for weight in weights], dtype=torch.int32)
    for weight, ranks in zip(weights, shards.summed(reached).tolist(), strict=True):
        weight.grad = weight.grad if ranks else None


def shard(model: Model) -> None:
    """Every rank ends with its rows of the weights of rank 0."""
    from torch.distributed.fsdp import fully_shard

    _require_shardable(model)
    get_backend("torch").cluster.join(this_rank())
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data = tensor.data.contiguous()
        distributed.broadcast(tensor.data, 0)
    everywhere = _uses(model)
    # A weight that is tied to another block's stays with the model as a whole.
    blocks = [block for block in _blocks(model) if all(everywhere[key] == n for key, n in _uses(block).items())]
    names = {layer: name for name, layer in model.named_modules()}
    named = {names[block]: block for block in blocks if _uses(block)}
    for layer in (*named.values(), model):
        title = repr(names[layer]) if names[layer] else "the model"
        places = [(part, name) for part in layer.modules() for name, weight in part.named_parameters(recurse=False)]
        places = [place for place in places if not shards.is_sharded(getattr(*place))]
        _require_one_dtype(title, [getattr(*place) for place in places])
        layer.register_forward_hook(partial(traceable_output, title))
        fully_shard(layer, mesh=shards.mesh(), reshard_after_forward=True)
        layer.register_forward_pre_hook(partial(_follow_gradients, {id(getattr(*place)): place for place in places}))
        # Otherwise ranks whose samples reach other weights would send gradients of other sizes.
        getattr(layer, "set_reduce_scatter_unused_params", bool)(True)
    setattr(model, _CALLS, BlockCalls(model, named))
    model.register_load_state_dict_pre_hook(_take_own_rows)
    if callable(getattr(model, "generate", None)):
        _offer(model, "generate")


def is_sharded(layer: nn.Module) -> bool:
    return type(layer).__bases__[0].__name__ == "FSDPModule"


def own_class(layer: nn.Module) -> type:
    """FSDP2 gives a layer a new class, which derives from its own."""
    return type(layer).__bases__[1] if is_sharded(layer) else type(layer)


def _offer(model: Model, method: str) -> None:
    """Have a method gather the weights, as `forward` does."""
    from torch.distributed.fsdp import register_fsdp_forward_method

    calls = vars(model)[_CALLS]
    if getattr(getattr(model, method), "func", None) != calls.run:
        register_fsdp_forward_method(model, method)
        gathering = getattr(model, method)
        setattr(model, method, update_wrapper(partial(calls.run, True, gathering), gathering))


def call(model: Model, method: str | None, run: Callable[[], object]) -> object:
    if method is not None:
        _offer(model, method)
    return vars(model)[_CALLS].run(method is not None, run)
