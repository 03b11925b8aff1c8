"""The sweeps that `select.over` makes choose one setting together, by its mean."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import mean
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sweep.state.seeded_sweep import SeededSweep

type _Losses = dict[int, float]
"""By member index, the `Select.to_loss` of one setting's trials that ran to their end."""


@dataclass(eq=False)
class SelectionGroup:
    """Sweeps whose trials at the same index have the same swept values, called a setting."""

    members: list[SeededSweep] = field(default_factory=list)
    id: str = ""
    """The hash of what the members compute, once all of them have started."""
    has_ended: bool = False
    is_complete: bool = False
    """It has chosen, and every trial of every member has a result."""
    _best: tuple[tuple[int, int], int | None] | None = None
    """The last result of `find_best_index`, after the members' progress at that time."""

    @property
    def is_busy(self) -> bool:
        """Whether a member waits for its inputs or its trials."""
        return any(m.state == "waiting" or m.remaining_count for m in reversed(self.members))

    def get_mean_score(self, index: int) -> float | None:
        """Return the mean selected metric of setting `index`; None unless each member has one."""
        scores = [member.get_score(member.trials[index][1]) for member in self.members]
        values = [score for score in scores if score is not None]
        return mean(values) if len(values) == len(scores) else None

    def _iter_settings(self) -> Iterator[tuple[int, _Losses]]:
        """Yield the index and the losses of each setting that has a score in every member."""
        select = self.members[0].stage.select
        assert select is not None
        for index in range(min(len(member.trials) for member in self.members)):
            losses = {}
            for position, member in enumerate(self.members):
                if (score := member.get_score(node := member.trials[index][1])) is None:
                    break
                if not member.is_truncated(node):
                    losses[position] = select.to_loss(score)
            else:
                yield index, losses

    def _find_best_setting(self) -> tuple[int | None, _Losses]:
        """Return the best setting that ran to its end everywhere. A tie goes to the earlier one."""
        complete = (item for item in self._iter_settings() if len(item[1]) == len(self.members))
        return min(complete, key=lambda item: mean(item[1].values()), default=(None, {}))

    def find_best_index(self) -> int | None:
        """Return the index of the best setting so far; None if none is complete."""
        members = self.members
        progress = sum(len(m.trials) for m in members), sum(m.remaining_count for m in members)
        if self._best is None or self._best[0] != progress:
            self._best = progress, self._find_best_setting()[0]
        return self._best[1]

    def list_unfinished_rivals(self) -> list[tuple[SeededSweep, int]]:
        """Return the member and index of each stopped trial that must finish before the choice.

        A scheduler decides for each member separately, so noise can stop the best setting on one
        seed. A setting is a rival if it beats the best complete one where it did finish.
        """
        if not self.members[0].stage.scheduler:
            return []
        self._best, best = None, self._find_best_setting()[1]
        settings = list(self._iter_settings())
        if best:
            settings = [
                (index, losses)
                for index, losses in settings
                if losses and mean(losses.values()) < mean(best[position] for position in losses)
            ]
        elif any(losses for _, losses in settings):
            settings = [(index, losses) for index, losses in settings if losses]
        return [
            (member, index)
            for index, losses in settings
            for position, member in enumerate(self.members)
            if position not in losses
        ]
