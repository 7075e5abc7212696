//! One weight: mapped in its stored type, widened to f32 on use, and kept that way while the budget lasts.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use tch::{Device, Kind, Tensor};

use super::one_row;
use crate::rounding::{Kernel, Rounding};
use crate::tensors::table;

/// A matrix that isn't kept is widened in blocks of this many values, so that no copy is ever large.
const BLOCK_VALUES: i64 = 8 << 20;

/// Beside a product with this many rows, merely widening a matrix again costs less than fresh memory to keep it in.
const MANY_ROWS: i64 = 384;

/// Up to this many rows, preparing the matrix is much of a product's time.
const FEW_ROWS: i64 = 64;

/// Under this many weights, another way to multiply costs more than it saves.
const FEW_WEIGHTS: usize = 1 << 16;

pub struct Budget {
    device: Device,
    bytes_left: Cell<usize>,
}

impl Budget {
    pub fn new(device: Device, bytes: usize) -> Self {
        Self { device, bytes_left: Cell::new(bytes) }
    }

    pub fn bytes_left(&self) -> usize {
        self.bytes_left.get()
    }

    fn take(&self, bytes: usize) -> bool {
        self.bytes_left.get().checked_sub(bytes).map(|left| self.bytes_left.set(left)).is_some()
    }
}

#[derive(Clone, Copy)]
pub enum Origin {
    Checkpoint,
    /// From `--weights`, and so quantised already.
    Engine(Option<Kernel>),
}

/// Clones share the stored tensor and its widened copy.
#[derive(Clone)]
pub struct Weight(Rc<Shared>);

struct Shared {
    stored: Box<dyn Fn() -> Tensor>,
    /// Whether `stored` costs nothing to call.
    is_mapped: bool,
    origin: Origin,
    budget: Rc<Budget>,
    used_before: Cell<bool>,
    kept: RefCell<Option<(Rounding, Tensor)>>,
}

impl Drop for Shared {
    fn drop(&mut self) {
        let freed = self.kept.get_mut().as_ref().map_or(0, |(_, kept)| widened_bytes(kept));
        self.budget.bytes_left.update(|left| left + freed);
    }
}

fn widened_bytes(tensor: &Tensor) -> usize {
    tensor.numel() * size_of::<f32>()
}

impl Weight {
    pub(super) fn new(stored: Tensor, origin: Origin, budget: Rc<Budget>) -> Self {
        Self::share(Box::new(move || stored.shallow_clone()), true, origin, budget)
    }

    fn share(stored: Box<dyn Fn() -> Tensor>, is_mapped: bool, origin: Origin, budget: Rc<Budget>) -> Self {
        Self(Rc::new(Shared {
            stored,
            is_mapped,
            origin,
            budget,
            used_before: Cell::new(false),
            kept: RefCell::new(None),
        }))
    }

    /// Another weight, made from this one's stored tensor whenever it is widened.
    pub fn derive(&self, edit: impl Fn(Tensor) -> Tensor + 'static) -> Self {
        let source = self.clone();
        Self::share(Box::new(move || edit(source.stored())), false, self.0.origin, self.0.budget.clone())
    }

    pub fn is(&self, other: &Weight) -> bool {
        Rc::ptr_eq(&self.0, &other.0)
    }

    pub fn kernel(&self) -> Option<Kernel> {
        match self.0.origin {
            Origin::Checkpoint => None,
            Origin::Engine(kernel) => kernel,
        }
    }

    pub fn shape(&self) -> Vec<i64> {
        self.stored().size()
    }

    /// A weight that is never quantised, such as a norm's or a bias.
    pub fn values(&self, rounding: Rounding) -> Tensor {
        let make = || rounding.small_weight(self.widen(&self.stored()));
        self.kept(rounding, make).unwrap_or_else(make)
    }

    /// Some rows of a table.
    pub fn rows(&self, rows: &[i64], rounding: Rounding) -> Tensor {
        let stored = self.stored();
        self.rounded(&stored.index_select(0, &table(rows, &stored)), rounding)
    }

    /// `x` times this matrix transposed.
    pub fn multiply(&self, x: &Tensor, rounding: Rounding) -> Tensor {
        let is_plain = self.0.is_mapped && rounding.keeps_bf16_weights();
        if is_plain && let Some(product) = one_row::multiply(x, &self.stored()) {
            return product;
        }
        let prepare = |stored: &Tensor| self.rounded(stored, rounding);
        let is_cheap = is_plain && x.size()[0] >= MANY_ROWS && x.device() == Device::Cpu;
        let kept = if is_cheap { None } else { self.kept(rounding, || prepare(&self.stored())) };
        let matrix = kept.as_ref().map_or_else(|| self.stored(), Tensor::shallow_clone);
        // A kept matrix goes in the same blocks, so that a repeated request runs the same kernels.
        let blocks = matrix.split((BLOCK_VALUES / matrix.size()[1]).max(1), 0).into_iter();
        let blocks = blocks.map(|block| if kept.is_some() { block } else { prepare(&block) });
        let mut products: Vec<Tensor> = blocks.map(|block| product(x, &block)).collect();
        if products.len() == 1 { products.remove(0) } else { Tensor::cat(&products, -1) }
    }

    fn rounded(&self, rows: &Tensor, rounding: Rounding) -> Tensor {
        match self.0.origin {
            Origin::Checkpoint => rounding.matrix(self.widen(rows)),
            Origin::Engine(_) => rounding.small_weight(self.widen(rows)),
        }
    }

    fn stored(&self) -> Tensor {
        (self.0.stored)()
    }

    fn widen(&self, stored: &Tensor) -> Tensor {
        stored.to_device(self.0.budget.device).to_kind(Kind::Float)
    }

    /// A copy is kept from the second use on, since a one-call prefill uses each weight once. Nothing is evicted:
    /// layers are used in a cycle, where keeping the first ones beats any replacement.
    fn kept(&self, rounding: Rounding, make: impl FnOnce() -> Tensor) -> Option<Tensor> {
        let mut kept = self.0.kept.borrow_mut();
        if kept.is_none()
            && rounding.is_repeatable()
            && self.0.used_before.replace(true)
            && self.0.budget.take(widened_bytes(&self.stored()))
        {
            *kept = Some((rounding, make()));
        }
        kept.as_ref().filter(|(made_with, _)| *made_with == rounding).map(|(_, tensor)| tensor.shallow_clone())
    }
}

fn product(x: &Tensor, matrix: &Tensor) -> Tensor {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("sse4a") // which only AMD has
        && x.device() == Device::Cpu
        && x.numel() > 0
        && matrix.numel() >= FEW_WEIGHTS
    {
        // MKL, libtorch's default, leaves AMD's AVX-512 unused, which makes oneDNN nearly twice as fast. Without
        // AVX-512 oneDNN gains nothing, and its longer sums have twice the rounding error.
        if is_x86_feature_detected!("avx512f") && tch::utils::has_mkldnn() {
            return x.to_mkldnn().mkldnn_linear::<Tensor>(&matrix.contiguous(), None).to_dense(None, false);
        }
        // MKL repacks its second operand, so that had better be the small one.
        if x.dim() == 2 && x.size()[0] <= FEW_ROWS {
            return matrix.matmul(&x.tr()).tr().contiguous();
        }
    }
    x.matmul(&matrix.tr())
}
