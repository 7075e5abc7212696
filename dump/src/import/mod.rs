//! Other people's file forms.

pub(crate) mod npy;
