"""Counts operator calls, host reads and compilations."""

from collections import Counter
from contextlib import ExitStack, contextmanager

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

# On a CPU these methods dispatch no operator, or only sometimes. On a GPU each one synchronizes with the device.
_HOST_READS = {"item", "tolist", "numpy", "cpu", "__bool__", "__int__", "__float__", "__index__", "__array__"}


def record_compilations(monkeypatch):
    """Compile without generating kernels. Return the options of each `torch.compile`, and Dynamo's counters."""
    compile_options = []

    def compile_without_kernels(function, compile_function=torch.compile, **options):
        compile_options.append(options)
        return compile_function(function, backend="aot_eager", **options)

    torch._dynamo.reset()
    counters = torch._dynamo.utils.counters
    counters.clear()
    monkeypatch.setattr(torch, "compile", compile_without_kernels)
    return compile_options, counters


class CallCounter:
    """`operators` and `host_reads` count, by name, the calls in the latest `count_calls` block."""

    def __init__(self):
        self.operators = Counter()
        self.host_reads = Counter()
        self.is_paused = False

    @contextmanager
    def count_calls(self):
        self.operators = Counter()
        self.host_reads = Counter()
        with _OperatorMode(self), _HostReadMode(self):
            yield self

    @contextmanager
    def pause(self):
        self.is_paused = True
        yield
        self.is_paused = False


class StepCounter(CallCounter):
    """Counts the calls of a training run from the end of step 1 to the end of step 2."""

    def __init__(self, monkeypatch):
        from norglm.training.trainer import Trainer  # The inference tests do not need it.

        super().__init__()
        counting = ExitStack()
        end_step = Trainer.end_step

        def end_step_and_toggle_counting(trainer, step, *arguments):
            counting.close()
            end_step(trainer, step, *arguments)
            if step == 1:
                counting.enter_context(self.count_calls())

        monkeypatch.setattr(Trainer, "end_step", end_step_and_toggle_counting)


class _OperatorMode(TorchDispatchMode):
    def __init__(self, counter):
        super().__init__()
        self.counter = counter

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if not self.counter.is_paused:
            self.counter.operators[operator.overloadpacket.__name__] += 1
        return operator(*args, **kwargs or {})


class _HostReadMode(TorchFunctionMode):
    def __init__(self, counter):
        super().__init__()
        self.counter = counter

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if not self.counter.is_paused and function.__name__ in _HOST_READS:
            self.counter.host_reads[function.__name__] += 1
        return function(*args, **kwargs or {})
