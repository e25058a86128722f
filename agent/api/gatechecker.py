"""Checks the windows and gates of a spec."""

from msgspec.structs import replace

from agent.api import constraints as c
from agent.api.checker import Checker
from agent.api.upgrade import Gate, ResourceGate, Window


class GateChecker(Checker):
    def windows(self, windows: tuple[Window, ...]) -> tuple[Window, ...]:
        return tuple(self._window(each, path) for each, path in self._entries(windows, "spec.windows"))

    def gates(self, gates: tuple[Gate, ...]) -> tuple[Gate, ...]:
        entries = self._entries(gates, "spec.gates", c.MOST_GATES)
        self._unique((gate.name for gate in gates), "spec.gates")
        for gate, path in entries:
            self._fits(c.NAME, gate.name, f"{path}.name")
            self._duration(gate.timeout, f"{path}.timeout")
            if (gate.resource is None) == (gate.prometheus is None):
                self.faults.append(f"{path} needs either resource or prometheus")
            if gate.resource is not None:
                self._resource(gate.resource, f"{path}.resource")
            if gate.prometheus is not None:
                self._fits(c.SERVER_URL, gate.prometheus.url, f"{path}.prometheus.url")
                self._fits(c.QUERY, gate.prometheus.query, f"{path}.prometheus.query")
                self._fits(c.CERTIFICATES, gate.prometheus.ca, f"{path}.prometheus.ca")
        return gates

    def _window(self, window: Window, path: str) -> Window:
        self._fits(c.START, window.start, f"{path}.start")
        self._fits(c.END, window.end, f"{path}.end")
        start, end = window.start.zfill(5), window.end.zfill(5)
        if start == end:
            self.faults.append(f"{path} starts when it ends: a whole day is 00:00 to 24:00")
        if window.days == ():
            self.faults.append(f"{path}.days is empty: name a day, or leave the list out for every day")
        for day, here in self._entries(window.days or (), f"{path}.days", len(c.DAYS)):
            self._fits(c.DAY, day, here)
        if self._fits(c.TIME_ZONE, window.time_zone, f"{path}.timeZone"):
            # Imported late, to keep it out of a worker's memory.
            from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

            try:
                ZoneInfo(window.time_zone)
            except (ZoneInfoNotFoundError, ValueError, OSError):
                self.faults.append(f"{path}.timeZone must be {c.TIME_ZONE.wanted}, not {window.time_zone!r}")
        days = window.days and tuple(day[:3].title() for day in window.days)
        return replace(window, start=start, end=end, days=days)

    def _resource(self, resource: ResourceGate, path: str) -> None:
        self._fits(c.API_VERSION, resource.api_version, f"{path}.apiVersion")
        self._fits(c.KIND, resource.kind, f"{path}.kind")
        self._fits(c.NAME, resource.namespace, f"{path}.namespace")
        self._fits(c.OBJECT_NAME, resource.name, f"{path}.name")
        self._fits(c.CONDITION, resource.condition, f"{path}.condition")
        self._fits(c.FIELD, resource.path, f"{path}.field")
        self._fits(c.VALUE, resource.equals, f"{path}.equals")
        self._fits(c.VALUE, resource.not_equals, f"{path}.notEquals")
        for value in resource.one_of or ():
            self._fits(c.VALUE, value, f"{path}.in")
        # The Upgrade's status shows whether the gate is open, which would leak the Secret's data.
        if (resource.api_version, resource.kind) == ("v1", "Secret"):
            self.faults.append(f"{path}: a gate may not read Secrets")
        self._selector(resource.selector, f"{path}.selector")
        if resource.selector is not None and resource.name is not None:
            self.faults.append(f"{path} takes a name or a selector, not both")
        if (resource.condition is None) == (resource.path is None):
            self.faults.append(f"{path} needs either condition or field")
        given = sum(each is not None for each in (resource.equals, resource.not_equals, resource.one_of))
        if given > 1 or (not given and resource.path is not None):
            self.faults.append(f"{path} needs one of equals, notEquals and in")
        if resource.one_of == ():
            self.faults.append(f"{path}.in is empty, so the gate could never open")
        self._at_most(resource.one_of or (), f"{path}.in")
