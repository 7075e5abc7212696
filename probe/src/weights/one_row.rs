//! One row times a bf16 matrix, in f32 and straight from the mapped file.
//!
//! A decode step only streams the weights through, so its speed is that of the memory. libtorch would need an f32 copy,
//! which is twice the bytes, or for a model past the budget a new copy at every step.

use std::array::from_fn;
use std::sync::Mutex;

use tch::{Device, Kind, Tensor};

use crate::tensors::to_host;

/// Sums that run side by side, which the compiler makes into vector code.
const LANES: usize = 32;

/// A thread takes at least this many weights at a time.
const TASK_WEIGHTS: usize = 1 << 16;

/// `x` times `matrix` transposed, or `None` unless they are of the kind that this is for.
pub fn multiply(x: &Tensor, matrix: &Tensor) -> Option<Tensor> {
    let width = *matrix.size().last()? as usize;
    let is_plain = matrix.kind() == Kind::BFloat16 && matrix.device() == Device::Cpu && matrix.is_contiguous();
    if !is_plain || x.device() != Device::Cpu || x.size() != [1, width as i64] {
        return None;
    }
    // SAFETY: a contiguous bf16 tensor on the CPU is that many aligned 16-bit values, and nothing writes to a weight.
    let weights = unsafe { std::slice::from_raw_parts(matrix.data_ptr().cast::<u16>(), matrix.numel()) };
    let (x, mut products, rows) = (to_host::<f32>(x), vec![0.0; weights.len() / width], TASK_WEIGHTS.div_ceil(width));
    let tasks = Mutex::new(products.chunks_mut(rows).zip(weights.chunks(rows * width)));
    let work = || {
        while let Some((products, weights)) = tasks.lock().ok().and_then(|mut tasks| tasks.next()) {
            fill(products, weights, &x);
        }
    };
    if weights.len() > TASK_WEIGHTS {
        on_each_thread(&work)
    } else {
        work()
    }
    Some(Tensor::from_slice(&products).unsqueeze(0))
}

/// libtorch's own threads. They spin between its operations, and so would hold up any other pool.
#[cfg(target_os = "linux")]
fn on_each_thread<Work: Fn() + Sync>(work: &Work) {
    unsafe extern "C" {
        fn GOMP_parallel(run: extern "C" fn(*const ()), work: *const (), threads: u32, flags: u32);
    }
    extern "C" fn run<Work: Fn()>(work: *const ()) {
        // SAFETY: it is the reference below, which outlives the call.
        unsafe { (*work.cast::<Work>())() }
    }
    // SAFETY: this is what `#pragma omp parallel` compiles to. It returns once every thread has.
    unsafe { GOMP_parallel(run::<Work>, std::ptr::from_ref(work).cast(), tch::get_num_threads() as u32, 0) }
}

#[cfg(not(target_os = "linux"))]
fn on_each_thread(work: &(impl Fn() + Sync)) {
    rayon::broadcast(|_| work());
}

fn fill(products: &mut [f32], weights: &[u16], x: &[f32]) {
    let widen = |bits: u16| f32::from_bits(u32::from(bits) << 16);
    let (x_blocks, x_rest) = x.as_chunks::<LANES>();
    for (product, row) in products.iter_mut().zip(weights.chunks_exact(x.len())) {
        let ((blocks, rest), mut sums) = (row.as_chunks::<LANES>(), [0.0; LANES]);
        for (block, x) in blocks.iter().zip(x_blocks) {
            for lane in 0..LANES {
                sums[lane] += widen(block[lane]) * x[lane];
            }
        }
        for (sum, (&bits, x)) in sums.iter_mut().zip(rest.iter().zip(x_rest)) {
            *sum += widen(bits) * x;
        }
        let eight: [f32; 8] = from_fn(|lane| (sums[lane] + sums[lane + 8]) + (sums[lane + 16] + sums[lane + 24]));
        let [a, b, c, d] = from_fn(|lane| eight[lane] + eight[lane + 4]);
        *product = (a + c) + (b + d);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_agrees_with_libtorch_in_f64() {
        for (outputs, width) in [(1, 5), (7, 32), (3000, 75)] {
            let values = |rows: i64| Tensor::arange(rows * width, (Kind::Float, Device::Cpu)).sin().view([rows, width]);
            let (x, matrix) = (values(1), values(outputs).to_kind(Kind::BFloat16));
            let expected = x.to_kind(Kind::Double).matmul(&matrix.to_kind(Kind::Double).tr());
            assert!(multiply(&x, &matrix).unwrap().to_kind(Kind::Double).allclose(&expected, 0.0, 2e-5, false));
        }
    }
}
