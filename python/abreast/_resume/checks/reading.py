"""Notices batches that the script has taken and not yet trained on.

A request is *idle* if nothing was trained since the one before. A step of several batches has idle
requests inside it, so a save waits for the next that is not. Idle requests that come only at the
start of a pass are a prefetcher's, and what that holds at a checkpoint is lost.
"""

from typing import Any

from abreast._resume.checks import WRAP_IT, warn
from abreast._resume.weights import Weights
from abreast._runtime.report import script_line

_MOST_WAITS = 64


class Reading:
    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._stamp: object = None
        self._idle = self._busy = self._lead_in = 0
        self._has_trained = self._is_steady = False
        self._lead_in_before_stop = self._lost = 0

    @property
    def is_inside_step(self) -> bool:
        return 0 < self._idle <= _MOST_WAITS

    def state(self) -> dict[str, Any]:
        return {"lead_in": self._lead_in, "is_steady": self._is_steady}

    def begin_pass(self, saved: dict[str, Any] | None = None) -> None:
        self._idle = self._busy = self._lead_in = 0
        self._has_trained, self._stamp = False, None
        self._lead_in_before_stop = saved["lead_in"] if saved else 0
        self._is_steady |= bool(saved and saved["is_steady"])

    def give(self) -> None:
        self._stamp = self._weights.activity()

    def ask(self) -> None:
        if self._stamp is None:
            return
        if self._stamp == self._weights.activity():
            self._idle, self._busy = self._idle + 1, 0
            self._lead_in += not self._has_trained
        else:
            self._is_steady |= self._busy > 0
            self._idle, self._busy, self._has_trained = 0, self._busy + 1, True
        self._stamp = None
        if self._lead_in:
            self._lost, self._lead_in_before_stop = self._lost or self._lead_in_before_stop, 0
        if self._lost and self._is_steady:
            warn(
                "the loop reads ahead, and the batches that it held at the checkpoint are lost: "
                f"{self._lost} will not be trained on\n  at {script_line()}\nhint: {WRAP_IT}"
            )
            self._lost = 0
