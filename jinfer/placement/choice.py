"""Which cards the options mean."""

import logging
from collections.abc import Iterator, Sequence

from jinfer.errors import RequestError
from jinfer.options.devices import DeviceOptions, overrides
from jinfer.placement import runtime
from jinfer.placement.cards import Card, find_cards
from jinfer.placement.names import is_host, look_up

log = logging.getLogger(__name__)


def choose_cards(options: DeviceOptions, present: Sequence[Card] | None = None) -> tuple[list[Card], list[Card]]:
    """Those of the model, in order, and those that a drafter or single tensors are sent to.

    They are among the machine's cards, unless others are assumed to be `present`.
    """
    names, rules = _names_for_model(options), overrides(options.override_tensor + options.spec_draft_override_tensor)
    others = [name for name in (*options.spec_draft_device, *(name for _, name in rules)) if not is_host(name)]
    cards = _candidates([*(names or ()), *others], wants_all=names is None) if present is None else present
    if names is None:
        chosen = list(_accelerators(options, cards) if present is None else present)
    else:
        chosen = [look_up(name, cards) for name in names]
    if twice := [card.name for card in chosen if chosen.count(card) > 1]:
        raise RequestError(f"--device names {twice[0]} twice")
    if options.split_mode == "tensor" and len(families := sorted({card.family for card in chosen})) > 1:
        raise RequestError(f"a tensor split cannot join {' and '.join(families)} devices; use -sm layer")
    if options.split_mode == "none" and chosen:
        chosen = [_main(options.main_gpu, chosen)]
    return chosen, [look_up(name, cards) for name in others]


def _names_for_model(options: DeviceOptions) -> Sequence[str] | None:
    """None stands for all accelerators."""
    if options.n_gpu_layers == 0 or (options.device and all(map(is_host, options.device))):
        return ()
    if any(map(is_host, options.device)):
        raise RequestError("--device: CPU and none stand alone; -ngl, --cpu-moe and -ot keep a part on the CPU")
    if options.split_mode != "none":
        return options.device or None
    if options.main_gpu == -1 or is_host(str(options.main_gpu)):
        return ()
    return options.device or ([options.main_gpu] if isinstance(options.main_gpu, str) else None)


def _candidates(names: Sequence[str], wants_all: bool) -> list[Card]:
    """What the `names` are looked up among. No driver is asked anything if only processors are named."""
    spelled = [card for card in map(Card.named, names) if card]
    virtual = list(dict.fromkeys(card for card in spelled if card.family == "CPU"))
    if not wants_all and all(Card.named(name) in virtual for name in names):
        return virtual
    cards = find_cards()
    if any(map(runtime.lacks_only_plugin, cards)) and not runtime.has_started():
        return cards + virtual  # JAX would warn that it falls back to the CPU
    if runtime.has_started() or all(map(runtime.obstacle, cards)):  # only JAX knows of others, such as TPUs
        runtime.start(virtual if wants_all or cards else spelled, with_accelerators=True)
        cards += [card for card in runtime.accelerators() if card not in cards]
    return cards + virtual


def _accelerators(options: DeviceOptions, cards: Sequence[Card]) -> Iterator[Card]:
    """Leaves out those that cannot be used, but for a GPU that lacks only JAX's plugin, which must end in a refusal.

    -mg and -ts count as they did before JAX started, whichever cards it has started on.
    """
    counts = options.split_mode == "none" or bool(options.tensor_split)
    for card in (card for card in cards if card.family != "CPU"):
        reason = None if runtime.lacks_only_plugin(card) else runtime.absence(card)
        if reason and (runtime.obstacle(card) or not counts):
            log.warning("%s is not used: %s", card.name, reason)
        else:
            yield card


def _main(main: int | str, cards: Sequence[Card]) -> Card:
    if isinstance(main, str):
        return look_up(main, cards)
    if main >= len(cards):
        raise RequestError(f"--main-gpu is {main}, but it counts from 0 among {', '.join(c.name for c in cards)}")
    return cards[main]
