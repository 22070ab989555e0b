//! Kubernetes quantities, such as `100M`, `1.5Gi` and `2e9`.

/// The quantity rounded up to a whole number, unless it is malformed, negative or beyond 64 bits.
pub fn parse(text: &str) -> Option<u64> {
    let text = text.strip_prefix('+').unwrap_or(text);
    let digits = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
    let (number, suffix) = text.split_at(digits);
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let mantissa: u128 = format!("{whole}{fraction}").parse().ok()?;
    let (binary, decimal) = exponents(suffix)?;
    let scaled = mantissa.checked_mul(1 << binary)?;
    let decimal = i32::from(decimal).checked_sub(fraction.len().try_into().ok()?)?;
    let power = 10u128.checked_pow(decimal.unsigned_abs())?;
    let value = if decimal < 0 { scaled.div_ceil(power) } else { scaled.checked_mul(power)? };
    value.try_into().ok()
}

/// The powers of two and of ten that a suffix stands for.
fn exponents(suffix: &str) -> Option<(u8, i8)> {
    let binary = (1..).zip(["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"]).map(|(step, name)| (name, (step * 10, 0)));
    let decimal = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"];
    let decimal = (-3..).zip(decimal).map(|(step, name)| (name, (0, step * 3)));
    match binary.chain(decimal).find(|(name, _)| *name == suffix) {
        Some((_, exponents)) => Some(exponents),
        None => Some((0, suffix.strip_prefix(['e', 'E'])?.parse().ok()?)),
    }
}
