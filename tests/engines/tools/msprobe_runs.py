"""Runs the fused port in chunks under the real msprobe, which saves every module's tensors."""

import json
from pathlib import Path

from cases import CHUNK, STEPS, cases
from fused_port import Port
from msprobe.pytorch import PrecisionDebugger

[case] = cases()
settings = {"task": "tensor", "dump_path": str(case.ours), "level": "L0", "tensor": {"data_mode": ["all"]}}
(file := case.folder / "msprobe.json").write_text(json.dumps(settings))
debugger, port = PrecisionDebugger(str(file)), Port(Path(case.checkpoint))
debugger.start(port)
port.serve(case.ids, CHUNK, STEPS)
debugger.stop()
debugger.step()
