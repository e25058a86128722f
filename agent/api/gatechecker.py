"""Checks the windows and gates of a spec."""

from msgspec.structs import replace

from agent.api import constraints as c
from agent.api.checker import Checker
from agent.api.upgrade import Gate, PrometheusGate, ResourceGate, Window


class GateChecker(Checker):
    def windows(self, windows: tuple[Window, ...]) -> tuple[Window, ...]:
        self._at_most(windows, c.MOST_ITEMS, "spec.windows")
        return tuple(self._window(each, f"spec.windows[{at}]") for at, each in enumerate(windows))

    def gates(self, gates: tuple[Gate, ...]) -> tuple[Gate, ...]:
        self._at_most(gates, c.MOST_GATES, "spec.gates")
        self._unique((gate.name for gate in gates), "spec.gates")
        for at, gate in enumerate(gates):
            path = f"spec.gates[{at}]"
            self._fits(c.NAME, gate.name, f"{path}.name")
            self._duration(gate.timeout, f"{path}.timeout")
            if (gate.resource is None) == (gate.prometheus is None):
                self.faults.append(f"{path} needs either resource or prometheus")
            if gate.resource is not None:
                self._resource(gate.resource, f"{path}.resource")
            if gate.prometheus is not None:
                self._prometheus(gate.prometheus, f"{path}.prometheus")
        return gates

    def _window(self, window: Window, path: str) -> Window:
        self._fits(c.START, window.start, f"{path}.start")
        self._fits(c.END, window.end, f"{path}.end")
        start, end = window.start.zfill(5), window.end.zfill(5)
        if start == end:
            self.faults.append(f"{path} starts when it ends: a whole day is 00:00 to 24:00")
        if window.days == ():
            self.faults.append(f"{path}.days is empty: name a day, or leave the list out for every day")
        self._at_most(window.days or (), len(c.DAYS), f"{path}.days")
        for at, day in enumerate(window.days or ()):
            self._fits(c.DAY, day, f"{path}.days[{at}]")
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
        for rule, text, name in (
            (c.API_VERSION, resource.api_version, "apiVersion"),
            (c.KIND, resource.kind, "kind"),
            (c.NAME, resource.namespace, "namespace"),
            (c.OBJECT_NAME, resource.name, "name"),
            (c.CONDITION, resource.condition, "condition"),
            (c.FIELD, resource.path, "field"),
            (c.VALUE, resource.equals, "equals"),
            (c.VALUE, resource.not_equals, "notEquals"),
            *((c.VALUE, value, "in") for value in resource.one_of or ()),
        ):
            if text is not None:
                self._fits(rule, text, f"{path}.{name}")
        # Even a bare open or closed would tell whoever may read the status something of its data.
        if (resource.api_version, resource.kind) == ("v1", "Secret"):
            self.faults.append(f"{path}: a gate may not read Secrets")
        if resource.selector is not None:
            self._selector(resource.selector, f"{path}.selector")
            if resource.name is not None:
                self.faults.append(f"{path} takes a name or a selector, not both")
        if (resource.condition is None) == (resource.path is None):
            self.faults.append(f"{path} needs either condition or field")
        given = sum(each is not None for each in (resource.equals, resource.not_equals, resource.one_of))
        if given > 1 or (not given and resource.path is not None):
            self.faults.append(f"{path} needs one of equals, notEquals and in")
        if resource.one_of == ():
            self.faults.append(f"{path}.in is empty, so the gate could never open")
        self._at_most(resource.one_of or (), c.MOST_ITEMS, f"{path}.in")

    def _prometheus(self, prometheus: PrometheusGate, path: str) -> None:
        self._fits(c.SERVER_URL, prometheus.url, f"{path}.url")
        self._fits(c.QUERY, prometheus.query, f"{path}.query")
        if prometheus.ca is not None:
            self._fits(c.CERTIFICATES, prometheus.ca, f"{path}.ca")
