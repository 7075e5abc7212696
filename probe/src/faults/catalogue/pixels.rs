use std::rc::Rc;

use image::metadata::Orientation;
use tch::Tensor;

use crate::faults::{Edit, Fault, Setting, Values, needs};
use crate::geometry::Size;
use crate::inputs::{CLIP_STATISTICS, Filter, Library, Packing, Statistics};
use crate::tensors::table;

pub const FAULTS: &[Fault] = &[
    Fault {
        id: "pixel-bgr",
        wrong: "swaps red and blue",
        fix: "Convert the decoded picture to RGB; OpenCV and many camera APIs give BGR.",
        needs: needs::TOWER,
        values: Values::None,
        forms: &[],
        edit: Edit::Picture(|picture| {
            Rc::make_mut(&mut picture.stored).pixels_mut().for_each(|pixel| pixel.0.reverse())
        }),
    },
    Fault {
        id: "pixel-mean-std",
        wrong: "normalises the pixels with another model's statistics",
        fix: "Take `image_mean` and `image_std` from this checkpoint's processor config.",
        needs: needs::TOWER,
        values: Values::Names(&["clip", "imagenet", "none"]),
        forms: &[],
        edit: Edit::PixelSpec(|spec, setting| {
            spec.statistics = match setting.name {
                "clip" => CLIP_STATISTICS,
                "imagenet" => Statistics { mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225] },
                _ => Statistics { mean: [0.0; 3], std: [1.0; 3] },
            }
        }),
    },
    Fault {
        id: "resize-filter",
        wrong: "resizes with another filter",
        fix: "Use the filter that the processor config's `resample` names, with antialiasing.",
        needs: needs::TOWER,
        values: Values::Names(&["nearest", "bilinear", "bicubic", "lanczos", "llama.cpp"]),
        forms: &["pillow", "opencv"],
        edit: Edit::PixelSpec(|spec, setting| {
            spec.antialias = setting.form == "pillow";
            spec.filter = match setting.name {
                "nearest" => Filter::Nearest,
                "bilinear" => Filter::Bilinear,
                "bicubic" => Filter::Bicubic,
                _ => Filter::Lanczos,
            };
            if setting.name == "llama.cpp" {
                spec.library = Library::LlamaCpp;
            }
        }),
    },
    Fault {
        id: "resize-letterbox",
        wrong: "keeps the picture's proportions and pads it with black",
        fix: "Stretch the picture to the size that the processor chooses, without padding.",
        needs: needs::TOWER,
        values: Values::None,
        forms: &[],
        edit: Edit::PixelSpec(|spec, _| spec.letterbox = true),
    },
    Fault {
        id: "exif-ignored",
        wrong: "ignores the picture's orientation tag",
        fix: "Turn the picture upright by its EXIF orientation before measuring or resizing it.",
        needs: needs::TOWER,
        values: Values::None,
        forms: &[],
        edit: Edit::Picture(|picture| picture.orientation = Orientation::NoTransforms),
    },
    Fault {
        id: "patch-order",
        wrong: "flattens the patches or their channels in another order",
        fix: "Flatten each patch as channel, (frame,) y, x, and order the patches as the processor does.",
        needs: needs::TOWER,
        values: Values::None,
        forms: &["channels-last", "frames-first", "transposed", "by-columns", "by-rows"],
        edit: Edit::Patches(reorder),
    },
];

fn reorder(patches: Tensor, grid: Size, packing: Packing, setting: Setting) -> Tensor {
    let cells: Vec<(i64, i64)> = grid.cells(packing.block()).collect();
    let sorted_by = |place: fn((i64, i64)) -> (i64, i64)| {
        let mut order = Vec::from_iter(0..grid.area());
        order.sort_by_key(|&index| place(cells[index as usize]));
        patches.index_select(0, &table(&order, &patches))
    };
    match setting.form {
        "channels-last" => patches.permute([0, 2, 3, 4, 1]),
        "frames-first" => patches.transpose(1, 2),
        "transposed" => patches.transpose(3, 4),
        "by-columns" => sorted_by(|(row, column)| (column, row)),
        _ => sorted_by(|cell| cell),
    }
}
