//! For each test of the proof, a claim that passes it and one that it rules out.

use ndarray::Array2;

use super::Claim;
use crate::backend::Matrix;
use crate::hypothesis::Candidates;
use crate::synthetic::{ROWS, Synthetic};

/// What `test` says of a signature of this size in layer 0, whose error is `error` of the signature and of another
/// random matrix.
fn judge(size: f32, error: impl Fn(&Matrix, &Matrix) -> Matrix, test: impl Fn(&Claim) -> bool) -> bool {
    let mut port = Synthetic::new(1, 4);
    let signature = port.random("signature") * size;
    port.plant(&error(&signature, &port.random("other")), [0]);
    let candidate = port.add(signature);
    test(&Claim::new(&port.residuals(), &[0], &candidate, Candidates::default()))
}

#[test]
fn has_full_size() {
    let at = |share: f32| judge(3.0, |signature, _| signature * share, |claim| claim.has_full_size());
    assert_eq!([at(0.7), at(1.0), at(1.3)], [false, true, false]);
}

#[test]
fn is_significant() {
    let at = |size: f32| judge(size, |signature, _| signature.clone(), |claim| claim.is_significant());
    assert_eq!([at(0.05), at(0.5)], [false, true]);
}

#[test]
fn is_significant_only_above_the_bias_of_rounding() {
    let alone = |size: f32| {
        let mut port = Synthetic::new(1, 1);
        port.errors[0] = port.random("signature") * size;
        let candidate = port.add(port.errors[0].clone());
        Claim::new(&port.residuals(), &[0], &candidate, Candidates::default()).is_significant()
    };
    assert_eq!([alone(0.02), alone(0.1)], [false, true]);
}

#[test]
fn fits_each_row() {
    let uneven_by = |spread: f32, size: f32| {
        let sizes = Array2::from_shape_fn((ROWS, 1), |(row, _)| if row % 2 == 0 { 1.0 - spread } else { 1.0 + spread });
        judge(size, |signature, _| signature * &sizes, |claim| claim.fits_each_row())
    };
    assert_eq!([uneven_by(0.0, 1.0), uneven_by(0.8, 1.0)], [true, false]);
    assert!(uneven_by(0.05, 50.0), "nearly all of the error goes");
}

#[test]
fn leaves_only_rounding() {
    let leaving = |rest: f32, size: f32| {
        let test = |claim: &Claim| Claim::leaves_only_rounding(claim.residuals, &[0], &claim.others, &claim.all);
        judge(size, |signature, other| signature + other * rest, test)
    };
    assert_eq!([leaving(0.0, 3.0), leaving(1.7, 3.0)], [true, false]);
    assert_eq!([leaving(1.7, 50.0), leaving(4.0, 50.0)], [true, false]);
}

#[test]
fn leaves_steps_like_their_peers() {
    let leaving = |rest: f32, size: f32| {
        judge(
            size,
            |signature, other| signature + other * rest,
            |claim| claim.leaves_steps_like_their_peers(&[0, 1, 2, 3]),
        )
    };
    assert_eq!([leaving(0.0, 0.5), leaving(1.0, 0.5), leaving(1.0, 2.0)], [true, false, true]);
}

#[test]
fn is_more_than_flips() {
    let tipping = |count: usize, margin: f32, elsewhere: f32| {
        let mut port = Synthetic::new(1, 1);
        let signature = port.tip_near_ties(count, margin) + port.random("elsewhere") * elsewhere;
        port.plant(&signature, [0]);
        let candidate = port.add(signature);
        Claim::new(&port.residuals(), &[0], &candidate, Candidates::default()).is_more_than_flips()
    };
    assert_eq!([tipping(2, 0.5, 0.0), tipping(2, 20.0, 0.0), tipping(ROWS, 0.5, 0.0)], [false, true, true]);
    assert_eq!([tipping(2, 0.5, 0.02), tipping(2, 0.5, 0.6)], [false, true]);
}

#[test]
fn is_apart_from_unknown_bugs() {
    let beside = |unknown: f32, size: f32| {
        let mut port = Synthetic::new(1, 2);
        let signature = port.random("signature") * size;
        port.plant(&signature, [0]);
        port.plant(&(port.random("other") * unknown), [1]);
        let candidate = port.add(signature).in_layers(Some([0].into()));
        Claim::new(&port.residuals(), &[0], &candidate, Candidates::default()).is_apart_from_unknown_bugs(&[0, 1], &[])
    };
    assert_eq!([beside(0.0, 2.0), beside(10.0, 2.0), beside(10.0, 20.0)], [true, false, true]);
}

#[test]
fn fitted_value_explains_enough() {
    let at = |value: f64, size: f32| {
        let mut port = Synthetic::new(1, 1);
        let signature = port.random("signature") * size;
        port.plant(&(&signature * value.ln() as f32), [0]);
        let candidate = port.add_scale(2.0, signature).at_number(value);
        Claim::new(&port.residuals(), &[0], &candidate, Candidates::default()).fitted_value_explains_enough()
    };
    assert_eq!([at(2.1, 0.7), at(2.1, 3.0)], [false, true]);
    assert!(at(2.0, 0.7), "a usual value was not free to fit");
}

#[test]
fn reaches_the_worst_rows() {
    let with_worst_row = |worst: usize, size: f32| {
        let mut port = Synthetic::new(1, 1);
        let mut signature = port.random("signature") * size;
        signature.slice_mut(ndarray::s![..ROWS - 3, ..]).fill(0.0);
        port.plant(&signature, [0]);
        let errors = Vec::from_iter((0..ROWS).map(|row| if row == worst { 0.5 } else { 0.1 }));
        let candidate = port.add(signature);
        Claim::new(&port.residuals(), &[0], &candidate, Candidates::default()).reaches_the_worst_rows(&errors)
    };
    assert_eq!([with_worst_row(ROWS - 1, 1.0), with_worst_row(0, 1.0)], [true, false]);
    assert!(with_worst_row(0, 100.0), "nearly all of the step's own error goes");
}

#[test]
fn beats() {
    let rival_off_by = |difference: f32| {
        let mut port = Synthetic::new(1, 1);
        let signature = port.random("signature") * 5.0;
        port.plant(&signature, [0]);
        let rival = port.add(&signature + port.random("other") * difference);
        let candidate = port.add(signature);
        Claim::new(&port.residuals(), &[0], &candidate, Candidates::default()).beats(&rival)
    };
    assert_eq!([rival_off_by(0.01), rival_off_by(0.5)], [false, true]);
}

#[test]
fn a_mistake_that_leaves_every_step_wrong_may_be_a_part_of_an_unknown_bug() {
    let mut port = Synthetic::new(0, 3);
    let signature = port.random("part") * 20.0;
    port.plant(&(&signature + port.random("rest") * 10.0), 0..3);
    let (candidate, residuals) = (port.add(signature), port.residuals());
    let claim = Claim::new(&residuals, &[1, 2], &candidate, Candidates::default()).where_explained();
    assert!(!claim.is_apart_from_unknown_bugs(&[0, 1, 2], &[]));
}
