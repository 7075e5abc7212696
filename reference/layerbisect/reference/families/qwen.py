"""Qwen3.5, Qwen3-VL and their relatives: one grid of rows for each picture, or for each pair of frames."""

from ..prompt import WHOLE, Crop, Prompt
from ..request import Request
from .vision import VisionFamily


class Qwen(VisionFamily):
    def raw_placeholder(self, kind: str) -> tuple[str, str]:
        token = getattr(self.processor, f"{kind}_token")
        return token, self.processor.vision_start_token + token + self.processor.vision_end_token

    def deepstack_sets(self) -> int:
        indexes = getattr(self.config.vision_config, "deepstack_visual_indexes", [])
        return len(indexes) if self.checkpoint.architecture.startswith("qwen3_vl") else 0

    def crops(self, request: Request, prompt: Prompt) -> list[Crop]:
        merged, paired = self.config.vision_config.spatial_merge_size, self.config.vision_config.temporal_patch_size
        keys = [key for key in ("image_grid_thw", "video_grid_thw") if key in prompt.inputs]
        grids = [grid for key in keys for grid in prompt.inputs[key].tolist()]
        return [
            Crop(index + step * paired, height // merged, width // merged, WHOLE)
            for index, (steps, height, width) in enumerate(grids)
            for step in range(steps)
        ]
