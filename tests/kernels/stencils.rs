//! The kernels of stencils.c that both languages are tested on.

#[no_mangle]
pub unsafe extern "C" fn smooth(input: *const f32, out: *mut f32, n: i32) {
    let input = std::slice::from_raw_parts(input, n as usize);
    for (i, place) in std::slice::from_raw_parts_mut(out, n as usize).iter_mut().enumerate() {
        *place = 0.5 * (input[i] + input[(i + 1).min(input.len() - 1)]);
    }
}

#[no_mangle]
pub unsafe extern "C" fn over_read(input: *const f32, out: *mut f32, n: i32) {
    for i in 0..n as isize {
        let weight = if i + 3 < n as isize { 0.5 } else { 0.0 };
        *out.offset(i) = *input.offset(i) + weight * *input.offset(i + 3);
    }
}

#[no_mangle]
pub unsafe extern "C" fn under_read(input: *const f32, out: *mut f32, n: i32) {
    for i in 0..n as isize {
        *out.offset(i) = *input.offset(i) - *input.offset(i - 2);
    }
}

#[no_mangle]
pub unsafe extern "C" fn over_write(input: *const f32, out: *mut f32, n: i32) {
    std::ptr::copy_nonoverlapping(input, out, (n as usize + 7) / 8 * 8);
}

#[no_mangle]
pub unsafe extern "C" fn skips_tail(input: *const f32, out: *mut f32, n: i32) {
    for i in 0..n as usize / 4 * 4 {
        *out.add(i) = 2.0 * *input.add(i);
    }
}
