//! Makes sure that a device is there and ready before any weight goes to it.

use anyhow::{Result, ensure};
use tch::{Cuda, Device, Tensor};

pub fn name(device: Device) -> String {
    match device {
        Device::Cuda(index) => format!("cuda:{index}"),
        other => format!("{other:?}").to_lowercase(),
    }
}

pub fn check(device: Device) -> Result<()> {
    let (present, found) = match device {
        Device::Cuda(_) if !tch::utils::has_cudart() => (false, "no CUDA library".into()),
        Device::Cuda(index) => {
            ((index as i64) < Cuda::device_count(), format!("{} CUDA devices", Cuda::device_count()))
        }
        Device::Mps => (tch::utils::has_mps(), "no Metal device".into()),
        _ => return Ok(()),
    };
    ensure!(present, "--device {}: libtorch finds {found} here; use --device cpu", name(device));
    Ok(())
}

/// MKL learns the CPU at its first `sin`, `exp` or the like. A second thread that calls meanwhile may get a kernel that
/// is right to 11 bits, so one thread makes that call alone.
pub fn settle_vector_math() {
    _ = Tensor::from(1_f32).exp();
}
