//! Runs the model of docs/cpp.md from Rust, if the file has the given SHA-256.
//!
//!   rustc --edition 2021 run.rs -L pt2kit/lib -C link-arg=-Wl,-rpath,"$PWD/pt2kit/lib"
//!   ./run model.pt2 DIGEST
use std::ffi::{c_char, c_int, c_void, CStr, CString};
use std::ptr::{null, null_mut};

type Handle = *mut c_void;
type Text = *const c_char;

#[repr(C)]
struct Setting {
    name: Text,
    value: Text,
}

#[link(name = "pt2kit")]
#[rustfmt::skip]
extern "C" {
    fn pt2kit_last_error() -> Text;
    fn pt2kit_open_file(path: Text, settings: *const Setting, count: usize, out: &mut Handle) -> c_int;
    fn pt2kit_session_new(archive: Handle, out: &mut Handle) -> c_int;
    fn pt2kit_from_buffer(data: *mut c_void, dtype: Text, sizes: *const i64, rank: usize,
                          out: &mut Handle) -> c_int;
    fn pt2kit_run(session: Handle, program: Text, inputs: *const Handle, input_count: usize,
                  outputs: *mut Handle, output_count: usize) -> c_int;
    fn pt2kit_to_buffer(tensor: Handle, dtype: Text, data: *mut c_void, size: usize) -> c_int;
    fn pt2kit_value_free(value: Handle);
    fn pt2kit_session_free(session: Handle);
    fn pt2kit_archive_free(archive: Handle);
}

/// A handle, and the function that frees it.
struct Owned(Handle, unsafe extern "C" fn(Handle));

impl Drop for Owned {
    fn drop(&mut self) {
        unsafe { (self.1)(self.0) }
    }
}

fn check(status: c_int) -> Result<(), String> {
    if status == 0 {
        return Ok(());
    }
    let message = unsafe { CStr::from_ptr(pt2kit_last_error()) };
    Err(message.to_string_lossy().into_owned())
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let argument = |at| std::env::args().nth(at).ok_or("Usage: run FILE DIGEST");
    let (path, digest) = (CString::new(argument(1)?)?, CString::new(argument(2)?)?);
    let pin = Setting {
        name: c"sha256".as_ptr(),
        value: digest.as_ptr(),
    };
    let mut x = [[1f32, 2., 3., 4.], [5., 6., 7., 8.]];
    let mut y = [0f32; 2];

    let mut archive = Owned(null_mut(), pt2kit_archive_free);
    let mut session = Owned(null_mut(), pt2kit_session_free);
    let mut input = Owned(null_mut(), pt2kit_value_free);
    let mut output = Owned(null_mut(), pt2kit_value_free);
    let (float32, sizes, bytes) = (c"float32".as_ptr(), [2, 4], size_of_val(&y));
    let (from, to) = (x.as_mut_ptr().cast(), y.as_mut_ptr().cast());
    #[rustfmt::skip]
    unsafe {
        check(pt2kit_open_file(path.as_ptr(), &pin, 1, &mut archive.0))?;
        check(pt2kit_session_new(archive.0, &mut session.0))?;
        check(pt2kit_from_buffer(from, float32, sizes.as_ptr(), 2, &mut input.0))?;
        check(pt2kit_run(session.0, null(), &input.0, 1, &mut output.0, 1))?;
        check(pt2kit_to_buffer(output.0, float32, to, bytes))?;
    };
    println!("{} {}", y[0], y[1]);
    Ok(())
}
