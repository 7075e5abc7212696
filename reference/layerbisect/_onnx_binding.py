"""ONNX Runtime's I/O binding, under capture."""

from typing import Any


class Binding:
    """An `IOBinding` that also binds the taps, and shows its user only their own outputs."""

    def __init__(self, binding: Any) -> None:
        self._binding = binding
        self._inputs: dict[str, Any] = {}
        self._outputs: list[str] = []  # in the order of binding, which is ONNX Runtime's
        self._own: set[str] = set()

    def bind_cpu_input(self, name: str, values: Any) -> None:
        self._binding.bind_cpu_input(name, values)
        self._inputs[name] = values

    def bind_ortvalue_input(self, name: str, value: Any) -> None:
        self._binding.bind_ortvalue_input(name, value)
        self._inputs[name] = value

    def bind_input(self, name: str, *arguments: Any, **named: Any) -> None:
        self._binding.bind_input(name, *arguments, **named)
        self._inputs.pop(name, None)

    def clear_binding_inputs(self) -> None:
        self._binding.clear_binding_inputs()
        self._inputs = {}

    def bind_output(self, name: str, *arguments: Any, **named: Any) -> None:
        self._binding.bind_output(name, *arguments, **named)
        self._note(name, is_own=True)

    def bind_ortvalue_output(self, name: str, value: Any) -> None:
        self._binding.bind_ortvalue_output(name, value)
        self._note(name, is_own=True)

    def clear_binding_outputs(self) -> None:
        self._binding.clear_binding_outputs()
        self._outputs, self._own = [], set()

    def get_outputs(self) -> list[Any]:
        return self._own_of(self._binding.get_outputs())

    def copy_outputs_to_cpu(self) -> list[Any]:
        return self._own_of(self._binding.copy_outputs_to_cpu())

    def run(self, session: Any, taps: Any, run_options: Any) -> dict[str, Any]:
        """Gives the taps' values. That of an input which was bound by its address is None."""
        inputs = {each.name for each in session.get_inputs()}
        for name in (name for name in taps if name not in inputs | self._own):
            self._binding.bind_output(name)  # anew, since its shape may be another
            self._note(name, is_own=False)
        session.run_with_iobinding(self._binding, run_options)
        values = self._inputs | dict(zip(self._outputs, self._binding.get_outputs(), strict=True))
        values = {
            name: value.numpy() if hasattr(value, "numpy") else value for name, value in values.items() if name in taps
        }
        return dict.fromkeys(taps) | values

    def __getattr__(self, name: str) -> Any:
        return getattr(self._binding, name)

    def _note(self, name: str, is_own: bool) -> None:
        if name not in self._outputs:
            self._outputs.append(name)
        if is_own:
            self._own.add(name)

    def _own_of(self, values: list[Any]) -> list[Any]:
        return [value for name, value in zip(self._outputs, values, strict=True) if name in self._own]
