//! `mdtrt_directory_*`.

use std::ffi::c_char;

use mdtrt_comm::Directory;

use super::{Out, Status, create, required};
use crate::first_copy::forward;
use crate::{guard, raw};

#[unsafe(no_mangle)]
unsafe extern "C" fn mdtrt_directory_create(
    address: *const c_char,
    secret: *const c_char,
    port: Out<i32>,
    directory: Out<Option<Box<Directory>>>,
) -> Status {
    forward!(mdtrt_directory_create(address, secret, port, directory));
    create(directory, "directory", || {
        // SAFETY: as the header requires of the caller.
        let text = |text, name| required(unsafe { raw::optional_text(text, name) }?, name);
        let port = required(port, "port")?;
        let directory = Directory::host(text(address, "address")?, text(secret, "secret")?)?;
        port.write(directory.address().port().into());
        Ok(directory)
    })
}

#[unsafe(no_mangle)]
extern "C" fn mdtrt_directory_destroy(directory: Option<Box<Directory>>) {
    forward!(mdtrt_directory_destroy(directory));
    guard::logged(None, || {
        drop(directory);
        Ok(())
    });
}
