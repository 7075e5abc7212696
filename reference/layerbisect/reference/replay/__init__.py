"""The worker that replays any transformers model for `probe --explain`. It has no code for any one family.

A step is replayed by the model's own forward. The layers that the step doesn't need are stubbed, the port's tensors are
put in at their taps, and the run stops at the step's end. `trace` finds out what each tap needs, `plan` works out the
layers and taps of one step from that, and `run` replays it.
"""
