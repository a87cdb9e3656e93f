//! What torch calls each type of element.

use crate::Dtype;

/// The type, torch's name for it, and the storage class of those that have one.
const NAMES: &[(Dtype, &str, Option<&str>)] = &[
    (Dtype::F32, "float32", Some("FloatStorage")),
    (Dtype::F64, "float64", Some("DoubleStorage")),
    (Dtype::F16, "float16", Some("HalfStorage")),
    (Dtype::BF16, "bfloat16", Some("BFloat16Storage")),
    (Dtype::I64, "int64", Some("LongStorage")),
    (Dtype::I32, "int32", Some("IntStorage")),
    (Dtype::I16, "int16", Some("ShortStorage")),
    (Dtype::I8, "int8", Some("CharStorage")),
    (Dtype::U8, "uint8", Some("ByteStorage")),
    (Dtype::BOOL, "bool", Some("BoolStorage")),
    (Dtype::C64, "complex64", Some("ComplexFloatStorage")),
    (Dtype::U16, "uint16", None),
    (Dtype::U32, "uint32", None),
    (Dtype::U64, "uint64", None),
    (Dtype::F8_E4M3, "float8_e4m3fn", None),
    (Dtype::F8_E4M3FNUZ, "float8_e4m3fnuz", None),
    (Dtype::F8_E5M2, "float8_e5m2", None),
    (Dtype::F8_E5M2FNUZ, "float8_e5m2fnuz", None),
    (Dtype::F8_E8M0, "float8_e8m0fnu", None),
];

/// The name of each `torch.dtype` that can be stored.
pub fn all() -> impl Iterator<Item = &'static str> {
    NAMES.iter().map(|row| row.1)
}

/// The name of the `torch.dtype`, and of its storage class if it has one.
pub fn names(dtype: Dtype) -> Option<(&'static str, Option<&'static str>)> {
    NAMES.iter().find(|row| row.0 == dtype).map(|&(_, name, storage)| (name, storage))
}

/// The type that a `torch.dtype` or a storage class of this name stands for.
pub fn named(name: &[u8]) -> Option<Dtype> {
    if name == b"UntypedStorage" {
        return Some(Dtype::U8);
    }
    let is_name = |candidate: &str| candidate.as_bytes() == name;
    NAMES.iter().find(|row| is_name(row.1) || row.2.is_some_and(is_name)).map(|row| row.0)
}

/// The bytes of an element of a storage class, including those that safetensors cannot hold.
pub(super) fn storage_width(name: &[u8]) -> Option<usize> {
    match name {
        b"ComplexDoubleStorage" => Some(16),
        b"QInt32Storage" => Some(4),
        b"QInt8Storage" | b"QUInt8Storage" | b"QUInt4x2Storage" | b"QUInt2x4Storage" => Some(1),
        _ => named(name).map(|dtype| dtype.bitsize() / 8),
    }
}
