//! The whole search on synthetic ports.

use std::time::Instant;

use indicatif::ProgressBar;

use super::first_rows::not_refuted;
use super::group::{Found, Group};
use crate::backend::Matrix;
use crate::budget::GLANCED_ROWS;
use crate::hypothesis::Candidates;
use crate::progress::Progress;
use crate::synthetic::{ROWS, Synthetic};

#[test]
fn pure_noise_gets_no_name_from_500_hypotheses_in_200_trials() {
    for seed in 0..200 {
        let mut port = Synthetic::new(seed, 3);
        port.add_decoys(500);
        // Engines are noisier or quieter than our draws.
        port.errors.iter_mut().for_each(|error| *error *= 0.6 + 0.1 * (seed % 10) as f32);
        let found = port.search();
        assert_eq!(found.examined.len(), 3);
        assert_eq!(found.first_marked(), None, "seed {seed}");
        assert_eq!(found.unexplained(&port.residuals()).next(), None, "seed {seed}");
    }
}

#[test]
fn noise_that_all_rows_share_is_no_likeness() {
    for seed in 0..200 {
        let mut port = Synthetic::new(seed, 12);
        let direction = port.random("direction") * 0.2;
        port.share_noise(direction.clone());
        port.add_scale(50.0, direction);
        assert_eq!(port.search().first_marked(), None, "seed {seed}");
    }
}

#[test]
fn mistakes_that_tip_the_same_near_ties_as_rounding_are_no_tie() {
    for seed in 0..20 {
        let mut port = Synthetic::new(seed, 1);
        let flips = port.tip_near_ties(3, 0.5);
        port.plant(&flips, [0]);
        for name in ["one", "other"] {
            port.add(&flips + port.random(name) * 0.02);
        }
        assert_eq!(port.search().first_marked(), None, "seed {seed}");
    }
}

#[test]
fn a_planted_signature_is_named_with_its_layers_even_under_the_noise() {
    for (seed, size) in (0..20).zip([0.5, 1.0, 4.0, 50.0].into_iter().cycle()) {
        let mut port = Synthetic::new(seed, 5);
        port.add_decoys(500);
        let signature = port.random("bug") * size;
        port.plant(&signature, 1..4);
        let planted = port.add(signature).in_layers(Some([1, 2, 3].into()));
        assert_eq!(port.search().mistakes().to_string(), format!("{planted};"), "seed {seed}");
    }
}

#[test]
fn a_planted_value_is_fitted_and_rounded() {
    for seed in 0..10 {
        let mut port = Synthetic::new(seed, 3);
        port.add_decoys(100);
        let signature = port.random("bug") * 10.0;
        port.plant(&(&signature * 37_f32.ln()), 0..3);
        port.add_scale(2.0, signature);
        assert_eq!(port.search().mistakes().to_string(), "100=37@0-2;", "seed {seed}");
    }
}

#[test]
fn two_planted_signatures_are_both_named() {
    let mut port = Synthetic::new(0, 3);
    port.add_decoys(100);
    for (name, size, layers) in [("gross", 30.0, 0..2), ("small", 6.0, 0..3)] {
        let signature = port.random(name) * size;
        port.plant(&signature, layers);
        port.add(signature);
    }
    assert_eq!(port.search().mistakes().to_string(), "100@0-1;101@0-2;");
}

#[test]
fn a_mistake_that_fits_only_beside_a_resemblance_is_not_named() {
    let mut port = Synthetic::new(0, 3);
    port.make_decoding();
    let (faint, other) = (port.random("faint"), port.random("other") * 3.0);
    port.plant(&(&faint * 37_f32.ln()), 0..3);
    port.plant(&other, [0]);
    port.add_scale(2.0, faint);
    port.add(other);
    let found = port.search();
    assert!(found.named.is_empty() && found.resemblance.is_some());
}

/// An error that has the signature's shape in every row, but its size only on average.
fn unevenly(signature: &Matrix, by: f32) -> Matrix {
    signature * Matrix::from_shape_fn((ROWS, 1), |(row, _)| if row % 2 == 0 { 1.0 - by } else { 1.0 + by })
}

#[test]
fn a_look_alike_is_not_named() {
    for (seed, size) in (0..20).zip([3.0, 5.0, 10.0, 50.0].into_iter().cycle()) {
        let mut port = Synthetic::new(seed, 5);
        port.add_decoys(100);
        // One has a part of the bug's error, and one has its shape in every row but at other sizes.
        let (part, shape) = (port.random("part") * size, port.random("shape") * size);
        port.plant(&(&part + port.random("rest") * size), [1]);
        port.plant(&unevenly(&shape, 0.6), [3]);
        port.add(part.clone());
        port.add_scale(2.0, part);
        port.add(shape);
        let found = port.search();
        assert_eq!(found.mistakes().to_string(), "", "seed {seed}");
        assert_eq!(Vec::from_iter(found.unexplained(&port.residuals())), [1, 3], "seed {seed}");
    }
}

#[test]
fn a_bug_under_the_noise_is_found_by_a_hypothesis_that_is_only_like_it() {
    for seed in 0..10 {
        let mut port = Synthetic::new(seed, 5);
        port.add_decoys(100);
        let signature = port.random("like") * 1.5;
        port.plant(&unevenly(&signature, 0.35), 2..5);
        port.add(signature);
        let found = port.search();
        assert_eq!((found.mistakes().to_string(), found.first_marked()), (String::new(), Some(2)), "seed {seed}");
        assert_eq!(found.unexplained(&port.residuals()).next(), None, "seed {seed}");
    }
}

#[test]
fn a_loose_fit_is_not_named_beside_an_unknown_bug_under_the_noise() {
    let named = |unknown: f32| {
        let mut port = Synthetic::new(0, 2);
        let (known, like) = (port.random("known") * 1.4, port.random("like"));
        port.plant(&known, 0..2);
        port.plant(&(unevenly(&like, 0.35) * unknown), 0..2);
        port.add(known);
        port.add(like);
        port.search().mistakes().to_string()
    };
    assert_eq!([named(0.0), named(1.0)], ["0@0-1;", ""]);
}

#[test]
fn an_unknown_bug_begins_in_the_first_layer_that_has_it_in_the_same_rows() {
    let start = |faint_row: usize| {
        let mut port = Synthetic::new(0, 4);
        let in_row = |wanted| Matrix::from_shape_fn((ROWS, 1), |(row, _)| f32::from(row == wanted));
        port.plant(&(port.random("faint") * in_row(faint_row) * 8.0), [1]);
        port.plant(&(port.random("clear") * in_row(5) * 50.0), [3]);
        let (found, residuals) = (port.search(), port.residuals());
        assert_eq!(Vec::from_iter(found.unexplained(&residuals)), [3]);
        found.start_of_unexplained(&residuals)
    };
    assert_eq!([start(5), start(6)], [Some(1), Some(3)]);
}

#[test]
fn a_set_is_not_started_twice_from_one_mistake() {
    let replays = |wordings: usize| {
        let mut port = Synthetic::new(0, 1);
        let part = port.random("part") * 30.0;
        port.plant(&(&part + port.random("rest") * 20.0), [0]);
        (0..wordings).for_each(|_| _ = port.add(part.clone()));
        (0..50).for_each(|decoy| _ = port.add(port.random(decoy) * 10.0));
        assert!(port.search().named.is_empty());
        port.whole_replays.get()
    };
    assert!(replays(2) < replays(1) + 10);
}

/// Searches a port that has a bug of this size, with the true hypothesis and one that differs from it far under the noise.
fn with_a_twin(size: f32) -> super::Findings {
    let mut port = Synthetic::new(0, 2);
    let signature = port.random("bug") * size;
    port.plant(&signature, 0..2);
    port.add(&signature + port.random("difference") * 0.01);
    port.add(signature);
    port.search()
}

#[test]
fn hypotheses_that_the_dump_cannot_tell_apart_are_a_tie() {
    let found = with_a_twin(3.0);
    assert!(found.named.is_empty());
    assert_eq!(found.tie.map(|tie| tie.hypotheses.len()), Some(2));
}

#[test]
fn hypotheses_that_compute_the_same_function_are_one_cause() {
    let found = with_a_twin(10.0);
    assert!(found.named.len() == 1 && found.tie.is_none());
}

#[test]
fn a_rare_hypothesis_is_tried_only_where_no_common_one_fits_closely() {
    let replays = |common_fits: bool, rare_ones: usize| {
        let mut port = Synthetic::new(0, 1);
        let (signature, other) = (port.random("bug") * 10.0, port.random("other") * 10.0);
        port.plant(&signature, [0]);
        let (common, rare) = if common_fits { (signature, other) } else { (other, signature) };
        port.add(common);
        (0..rare_ones).for_each(|_| port.add_rare(rare.clone()));
        (port.search().mistakes().to_string(), port.whole_replays.get())
    };
    assert_eq!(replays(false, 1).0, "1@0;");
    assert_eq!(replays(true, 50), replays(true, 0));
}

#[test]
fn a_mistake_under_the_noise_gives_way_to_a_rare_one_that_it_is_a_part_of() {
    for seed in 0..10 {
        let mut port = Synthetic::new(seed, 4);
        let part = port.random("part") * 0.6;
        let whole = &part + port.random("rest") * 0.6;
        port.plant(&whole, 0..4);
        port.add(part);
        port.add_rare(whole);
        assert_eq!(port.search().mistakes().to_string(), "1@0-3;", "seed {seed}");
    }
}

/// A costly port among many decoys, after a search that has found its bug of this size.
fn searched_costly_port(size: f32) -> Synthetic {
    let mut port = Synthetic::new(0, 1);
    port.make_costly();
    port.add_decoys(300);
    let signature = port.random("bug") * size;
    port.plant(&signature, [0]);
    port.add(signature);
    let found = Group::new(&port.residuals(), &[0], Candidates::HEALTHY, true).search();
    assert!(matches!(found, Found::Proved(proved) if proved.to_string() == "300@0;"));
    port
}

#[test]
fn a_costly_step_is_searched_on_its_first_rows() {
    assert_eq!(searched_costly_port(10.0).whole_replays.get(), 2);
}

#[test]
fn a_gross_error_drops_most_hypotheses_at_a_glance() {
    let replays = searched_costly_port(30.0).shorter_replays.take();
    let beyond_a_glance = replays.iter().filter(|&&rows| rows > GLANCED_ROWS).count();
    assert!(beyond_a_glance < 150, "{beyond_a_glance}");
}

#[test]
fn a_window_is_not_replayed_if_the_rows_that_it_spares_are_wrong() {
    let sieved = |first_wrong_row: usize| {
        let mut port = Synthetic::new(0, 1);
        let signature = port.random("bug") * 10.0;
        let mut error = signature.clone();
        error.slice_mut(ndarray::s![..first_wrong_row, ..]).fill(0.0);
        port.plant(&error, [0]);
        let (window, everywhere) = (port.add_window(signature.clone()), port.add(signature));
        let guesses = vec![[8.0, 16.0, 32.0].map(|rows| window.at_number(rows)).into(), vec![everywhere]];
        let kept = not_refuted(&port.residuals(), &[0], Candidates::HEALTHY, guesses);
        (Candidates(kept.concat()).to_string(), port.whole_replays.get())
    };
    assert_eq!(sieved(0), ("0=8@0;1@0;".into(), 3));
    assert_eq!(sieved(32), ("0=32@0;".into(), 5));
}

#[test]
fn a_mistake_that_fits_only_the_first_rows_gives_way_to_one_that_fits_all() {
    for seed in 0..10 {
        let mut port = Synthetic::new(seed, 2);
        port.make_costly();
        let signature = port.random("bug") * 10.0;
        let mut look_alike = signature.clone();
        look_alike.slice_mut(ndarray::s![ROWS / 2.., ..]).fill(0.0);
        port.plant(&signature, 0..2);
        port.add(look_alike);
        port.add(signature);
        assert_eq!(port.search().mistakes().to_string(), "1@0-1;", "seed {seed}");
    }
}

#[test]
fn a_search_that_is_out_of_time_examines_and_names_nothing() {
    let mut port = Synthetic::new(0, 2);
    let signature = port.random("bug") * 10.0;
    port.plant(&signature, 0..2);
    port.add(signature);
    port.progress = Progress::new(ProgressBar::hidden(), Some(Instant::now()));
    let found = port.search();
    assert!(found.named.is_empty() && found.examined.is_empty() && port.progress.was_cut_short());
}
