"""Which states a loader accepts, and what it makes of one that was saved under other settings."""

from dataclasses import replace
from functools import partial

from loaderpool._errors import warn
from loaderpool._marks import Anchor, Mark

from .checkpoint import Checkpoint, Identity, Position
from .randomness import Randomness
from .source import Source, length

_HINTS = {
    "mode": " A DataLoader is keyed if it has a seed, and stock if not.",
    "size": " The dataset's length has changed.",
    "rank": " With a stream, an undivided Feed or in_order=False, each rank needs its own state.",
    "num_workers": " A stream is split among its workers.",
}


def identify(source: Source, randomness: Randomness, opened_with: int | None) -> Identity:
    """`opened_with` is the dataset's length as the epoch opened."""
    inputs, options, size = source.inputs, source.options, source.size()
    return Identity(
        mode=randomness.mode,
        kind=source.kind,
        shuffle=inputs.shuffle,
        seed=randomness.seed,
        size=opened_with,
        grown_to=size if (size or 0) > (opened_with or 0) else None,
        sampler_size=length(inputs.sampler) if inputs.grouper is not None else None,
        batch_size=options.batch_size,
        drop_last=options.drop_last,
        in_order=source.in_order,
        num_workers=options.num_workers,
        rank=source.rank,
        world_size=source.world_size,
        one_order=source.is_dealt,
        mixture=None if (mix := source.samplers.mix) is None else mix._recipe,
    )


def _way_out(saved: Checkpoint) -> str:
    return f"call set_epoch({saved.following}) instead of loading the state."


def _has_whole_order(identity: Identity) -> bool:
    return identity.one_order or identity.world_size == 1


def _change_of_mixture(saved: Checkpoint, source: Source) -> str:
    theirs, position, mix = saved.identity, saved.position, source.samplers.mix
    under_way = saved.is_mid_epoch
    if theirs.mixture is None or mix is None:
        return "only one of the two loaders has a Mix" if under_way and (theirs.mixture or mix) else ""
    size = theirs.mixture["size"]
    is_prefix = theirs.shuffle == "sequential" and not (position.ahead or position.dealt)
    draws = saved.following * size + under_way * (position.mark.place if is_prefix else size)
    if draws and size != len(mix):
        return f"its size was {size}, and is {len(mix)}"
    return mix._difference(theirs.mixture, draws)


def fit(saved: Checkpoint, source: Source, randomness: Randomness) -> Checkpoint:
    """The state as this loader can go on from it. Raises ValueError if that would lose or repeat samples."""
    theirs, ours, position = saved.identity, identify(source, randomness, source.size()), saved.position
    if theirs.in_order and (theirs.one_order or ours.one_order) and all(map(_has_whole_order, (theirs, ours))):
        saved = replace(saved, identity=(theirs := replace(theirs, rank=ours.rank, world_size=ours.world_size)))
    elif theirs.one_order != ours.one_order and theirs.world_size == ours.world_size and saved.is_mid_epoch:
        raise ValueError(f"The state was saved with another `shard`. Change that back, or {_way_out(saved)}")
    accept = partial(source.accept, make_log=partial(randomness.log, source))

    def difference(names: list[str]) -> tuple[str, str] | None:
        for name in names:
            if (then := getattr(theirs, name)) != (now := getattr(ours, name)):
                text = f"The state was saved with {name}={then!r}, but this loader has {name}={now!r}."
                return name, text + _HINTS.get(name, "")
        return None

    def refuse(text: str) -> ValueError:
        return ValueError(f"{text} Change that back, or {_way_out(saved)}")

    if found := difference(["mode", "kind", "seed", "shuffle"]):
        raise refuse(found[1])
    if changed := _change_of_mixture(saved, source):
        raise refuse(f"The loader's Mix wouldn't give the draws that came before the state: {changed}.")
    if saved.is_mid_epoch:
        # Out of order, the ranks differ in what they have delivered.
        found = difference(source.fixed_in_epoch(saved) + ["world_size", "rank"] * (not theirs.in_order))
        if found is None:
            return accept(saved)
        # Another rank might resume where this one started anew, and they would fall out of step.
        if randomness.promises_resume or found[0] == "rank":
            raise refuse(found[1])
        warn(f"{found[1]} So epoch {saved.epoch} starts anew. To resume in its middle, change that back.")
    elif not difference(["size", "world_size", *["sampler_size"] * (theirs.rank == ours.rank)]):
        return accept(saved)
    # A sampler's own state is about the data as it was.
    mark = Mark(anchor=Anchor(start=position.mark.anchor.start if saved.goes_on else None), ended=position.finished)
    position = Position(position.finished, mark, (), position.next_sampler_epoch, generators=position.generators)
    return accept(replace(saved, identity=replace(ours, rank=theirs.rank), position=position))
