//! The shapes in which processors hand crops to a tower.

use tch::Tensor;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Packing {
    /// 1 x crops x 3 x height x width.
    Tiles { patch: i64 },
    /// 1 x 3 x patch x (patch * patches): all patches side by side.
    Strip { patch: i64 },
    /// Patches x (3 * frames * patch * patch), in square blocks of `block` patches. A still fills every frame.
    Rows { patch: i64, frames: i64, block: i64 },
}

impl Packing {
    pub fn patch(self) -> i64 {
        let (Self::Tiles { patch } | Self::Strip { patch } | Self::Rows { patch, .. }) = self;
        patch
    }

    /// The side of the blocks in which a crop's patches come; 1 is reading order.
    pub fn block(self) -> i64 {
        if let Self::Rows { block, .. } = self { block } else { 1 }
    }

    /// How many frames one patch spans.
    pub fn frames(self) -> i64 {
        if let Self::Rows { frames, .. } = self { frames } else { 1 }
    }

    /// From crops of frames x 3 x height x width to the `pixels` tap.
    pub fn pack(self, crops: &[Tensor]) -> Tensor {
        let join = |each: &dyn Fn(&Tensor) -> Tensor| Tensor::cat(&crops.iter().map(each).collect::<Vec<_>>(), 0);
        match self {
            Self::Tiles { .. } => Tensor::cat(crops, 0).unsqueeze(0),
            Self::Strip { .. } => join(&|crop| self.cut(crop)).permute([1, 2, 0, 3]).flatten(2, 3).unsqueeze(0),
            Self::Rows { frames, .. } => join(&|crop| {
                let by_frame = self.cut(crop).unflatten(0, [crop.size()[0], -1]);
                by_frame.permute([1, 2, 0, 3, 4]).expand([-1, -1, frames, -1, -1], false).flatten(1, -1)
            }),
        }
    }

    /// From the `pixels` tap to one row for each patch.
    pub fn patches(self, pixels: &Tensor) -> Tensor {
        match self {
            Self::Tiles { .. } => self.cut(pixels).flatten(1, -1),
            Self::Strip { patch } => pixels.reshape([3, patch, -1, patch]).permute([2, 0, 1, 3]).flatten(1, -1),
            Self::Rows { .. } => pixels.shallow_clone(),
        }
    }

    /// From crops of one size to patches x 3 x patch x patch.
    fn cut(self, crops: &Tensor) -> Tensor {
        let (patch, block, size) = (self.patch(), self.block(), crops.size());
        let [down, across] = [2, 1].map(|from_end| size[size.len() - from_end] / (patch * block));
        let blocks = crops.reshape([-1, 3, down, block, patch, across, block, patch]);
        blocks.permute([0, 2, 5, 3, 6, 1, 4, 7]).reshape([-1, 3, patch, patch])
    }
}
