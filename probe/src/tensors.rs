//! Moves small things between the host and a tensor's device.

use std::ops::Range;

use tch::kind::Element;
use tch::{Device, Kind, Tensor};

/// Host values on the device of `beside`. Every table, index and mask starts here, so none can stay behind.
pub fn table<T: Element>(values: &[T], beside: &Tensor) -> Tensor {
    Tensor::from_slice(values).to_device(beside.device())
}

/// All elements, in row-major order.
pub fn to_host<T: Element + Copy>(tensor: &Tensor) -> Vec<T> {
    let mut values = vec![T::ZERO; tensor.numel()];
    tensor.to_device(Device::Cpu).to_kind(T::KIND).contiguous().copy_data(&mut values, tensor.numel());
    values
}

pub fn row_count(tensor: &Tensor) -> usize {
    tensor.size()[0] as usize
}

pub fn take_rows(tensor: &Tensor, rows: &Range<usize>) -> Tensor {
    tensor.narrow(0, rows.start as i64, rows.len() as i64)
}

/// The sum over the last axis.
pub fn sum_last(tensor: &Tensor, keep_axis: bool) -> Tensor {
    tensor.sum_dim_intlist(-1, keep_axis, None::<Kind>)
}

pub fn to_array(rows: &Tensor) -> ndarray::Array2<f32> {
    ndarray::Array2::from_shape_vec((row_count(rows), rows.size()[1] as usize), to_host(rows)).expect("a matrix")
}

pub fn from_array(rows: &ndarray::Array2<f32>, device: Device) -> Tensor {
    let values = rows.as_standard_layout();
    let shape = [rows.nrows() as i64, rows.ncols() as i64];
    Tensor::from_slice(values.as_slice().expect("a standard layout")).view(shape).to_device(device)
}
