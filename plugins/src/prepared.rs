//! Tensors that have passed a layer's checks, with the call that they make.
//!
//! When a shape changes, all of a model's layers see it, and most of them are alike. So a thread
//! remembers its latest checks, and only the first such layer pays for one.

use std::cell::RefCell;
use std::sync::Arc;

use arrayvec::ArrayVec;
use mdtrt_comm::{CallLayout, Result};

use crate::signature::MAX_TENSORS;
use crate::{LayerSpec, TensorDesc};

/// Enough for the kinds of call that take turns in a model.
const REMEMBERED: usize = 4;

thread_local! {
    /// The newest is last.
    static LATEST: RefCell<ArrayVec<(Arc<LayerSpec>, Prepared), REMEMBERED>> =
        const { RefCell::new(ArrayVec::new_const()) };
}

#[derive(Clone, Default)]
pub(crate) struct Prepared {
    pub layout: Option<CallLayout>,
    input_count: usize,
    /// The inputs, and then the outputs.
    tensors: ArrayVec<TensorDesc, { 2 * MAX_TENSORS }>,
}

impl Prepared {
    #[inline]
    pub fn sides(&self) -> [&[TensorDesc]; 2] {
        self.tensors.split_at(self.input_count).into()
    }

    /// Takes these tensors if `check` passes them, or has just done so for a layer like `layer`.
    pub fn set<'a>(
        &mut self,
        layer: &Arc<LayerSpec>,
        inputs: impl ExactSizeIterator<Item = &'a TensorDesc> + Clone,
        outputs: impl Iterator<Item = &'a TensorDesc> + Clone,
        check: impl FnOnce() -> Result<CallLayout>,
    ) -> Result<()> {
        let (input_count, tensors) = (inputs.len(), inputs.chain(outputs));
        let is_it = |(other, prepared): &&(Arc<LayerSpec>, Self)| {
            prepared.input_count == input_count
                && prepared.tensors.iter().eq(tensors.clone())
                && other.signature == layer.signature
                && other.group() == layer.group()
        };
        // A thread that is ending has no memory left, and checks every time.
        let known = LATEST.try_with(|it| it.borrow().iter().rfind(is_it)?.1.layout.clone());
        let known = known.ok().flatten();
        let is_new = known.is_none();
        self.layout = Some(known.map_or_else(check, Ok)?);
        self.input_count = input_count;
        self.tensors.clear();
        self.tensors.extend(tensors.copied());
        if is_new {
            let _ = LATEST.try_with(|latest| {
                let mut latest = latest.borrow_mut();
                if latest.is_full() {
                    latest.remove(0);
                }
                latest.push((layer.clone(), self.clone()));
            });
        }
        Ok(())
    }
}
