use crate::faults::{Edit, Fault, Setting, Values, needs};
use crate::inputs::{Crop, Position};

pub const FAULTS: &[Fault] = &[
    Fault {
        id: "positions-1d",
        wrong: "counts rows where the model wants three position planes",
        fix: "Compute the t, h and w planes from the pictures' grids, and hand all three to the rope.",
        needs: needs::PLANES,
        values: Values::None,
        forms: &[],
        edit: Edit::Positions(|positions, _, _, _| count_from(0, positions)),
    },
    Fault {
        id: "positions-hw-swapped",
        wrong: "swaps the h and w planes",
        fix: "Order the planes t, h, w: the second follows a picture's rows and the third its columns.",
        needs: needs::PLANES,
        values: Values::None,
        forms: &[],
        edit: Edit::Positions(|positions, _, _, _| positions.iter_mut().for_each(|position| position.swap(1, 2))),
    },
    Fault {
        id: "positions-shift-after-image",
        wrong: "resumes text after a picture at the wrong position",
        fix: "Resume at the reference's position: with three planes a picture moves the count by its longer side, not by its rows.",
        needs: needs::TOWER,
        values: Values::Offset(3),
        forms: &["after-markers", "after-pads", "after-one-marker"],
        edit: Edit::Positions(shift_after_pictures),
    },
    Fault {
        id: "positions-restart-per-chunk",
        wrong: "starts each chunk's positions at 0",
        fix: "Compute positions once for the whole prompt, and give each chunk its own slice of every plane.",
        needs: needs::ANY,
        values: Values::Chunk,
        forms: &["rebased", "counted", "first-rows"],
        edit: Edit::Positions(restart_each_chunk),
    },
    Fault {
        id: "decode-delta-lost",
        wrong: "decodes at the cache length instead of the last position plus one",
        fix: "Keep the difference between the largest position plus one and the prompt's length, and add it at each step.",
        needs: needs::PLANES,
        values: Values::None,
        forms: &[],
        edit: Edit::Positions(|positions, prompt, _, _| count_from(prompt, positions)),
    },
];

/// From `first` on, a row's position is its index.
fn count_from(first: usize, positions: &mut [Position]) {
    (0..).zip(positions).skip(first).for_each(|(row, position)| *position = [row; 3]);
}

fn shift_after_pictures(positions: &mut [Position], _: usize, crops: &[Crop], setting: Setting) {
    for picture in crops.chunk_by(|a, b| a.picture == b.picture) {
        let pads_end = picture[picture.len() - 1].rows().end;
        // The markers that still belong to a picture share its t.
        let markers = positions[pads_end..].iter().take_while(|position| position[0] == positions[pads_end - 1][0]);
        let resume = match setting.form {
            "after-markers" => pads_end + markers.count(),
            "after-pads" => pads_end,
            _ => pads_end + 1,
        };
        positions.iter_mut().skip(resume).flatten().for_each(|plane| *plane += setting.number as i64);
    }
}

fn restart_each_chunk(positions: &mut [Position], prompt: usize, _: &[Crop], setting: Setting) {
    let (first, later) = positions[..prompt].split_at_mut(prompt.min(setting.number as usize));
    for chunk in later.chunks_mut(first.len()) {
        let start = chunk[0][0];
        match setting.form {
            "rebased" => chunk.iter_mut().flatten().for_each(|plane| *plane -= start),
            "counted" => count_from(0, chunk),
            _ => chunk.copy_from_slice(&first[..chunk.len()]),
        }
    }
    if setting.form == "counted" {
        count_from(0, first);
    }
}
