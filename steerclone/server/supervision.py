"""Connects an environment in this process to the dashboard: the operator's commands in, and its resets out."""

from typing import Protocol, runtime_checkable

from steerclone.core.rollout import Transition
from steerclone.core.types import Environment, NavigationInput
from steerclone.policies.human import OperatorInput
from steerclone.server.status import ServerStatus


@runtime_checkable
class _InteractiveEnvironment(Protocol):
    """The interface of `worlds.interactive.InteractiveEnv`, whose import would load numba for a replay too."""

    is_reverse_locked: bool

    @property
    def has_route(self) -> bool: ...

    @property
    def has_junctions(self) -> bool: ...

    @property
    def accepted_navigation(self) -> NavigationInput: ...

    def request_navigation(self, request: NavigationInput) -> str | None: ...


class EnvironmentSupervisor:
    """Configures `operator` for `environment`. Call `observe_step` after each step, on the episode's thread."""

    def __init__(self, environment: Environment, operator: OperatorInput, status: ServerStatus) -> None:
        self._operator = operator
        self._status = status
        self._simulator = environment if isinstance(environment, _InteractiveEnvironment) else None
        status.reset_count = 0
        operator.pedals.is_reverse_locked = bool(self._simulator) or not getattr(environment, "can_reverse", True)
        if self._simulator:
            operator.is_replanning_route = self._simulator.has_route
            status.has_junctions = self._simulator.has_junctions

    def observe_step(self, transition: Transition, consequence: str = "") -> None:
        """`consequence` is a sentence that is added to the notice of a reset."""
        if transition.info.intervention:
            self._status.record_reset(f"The car {transition.info.intervention}, and was reset. {consequence}".strip())
        if self._simulator is None or not self._simulator.has_route:
            return
        request = self._operator.navigation
        rejection = self._simulator.request_navigation(request)
        if rejection:
            self._status.show_notice("navigation", f'The command "{request}" was not applied: {rejection}.')
        self._status.accepted_navigation = self._simulator.accepted_navigation

    def set_reverse_lock(self, *, is_locked: bool) -> None:
        if self._simulator:
            self._simulator.is_reverse_locked = is_locked
