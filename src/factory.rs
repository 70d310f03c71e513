//! The Rust half of a TensorRT plugin creator.

use std::ffi::c_char;

use mdtrt_plugins::{
    NAMESPACE, Operation, Phase, Plugin, STATE_FIELD, VERSION, legacy, operations,
};

use crate::bridge::{About, CField, FieldName};
use crate::tensorrt::{Library, Read, follow_load_library};
use crate::trt_plugin::TrtPlugin;
use crate::{guard, raw};

/// Makes one operation's plugins for one TensorRT.
pub struct Factory {
    pub operation: &'static Operation,
    /// Whose logger the plugins use.
    pub caller: Option<Library>,
    pub role: Role,
}

/// Under whose names a creator is registered.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// Ours, at this place in the list that `getCreators` returns.
    Listed(usize),
    /// TensorRT-LLM's, behind the V2 adapter.
    Legacy,
}

impl Factory {
    pub fn about(&self) -> About {
        let ours = self.operation.fields().map(|field| (field.name, field.type_code));
        let (namespace, fields) = match self.role {
            Role::Listed(_) => (NAMESPACE, ours.collect()),
            Role::Legacy => (legacy::NAMESPACE, vec![legacy::FIELD]),
        };
        About {
            name: self.operation.name().into(),
            version: VERSION.into(),
            plugin_namespace: namespace.into(),
            state_field: STATE_FIELD.into(),
            fields: fields
                .into_iter()
                .map(|(name, type_code)| FieldName { name: name.into(), type_code })
                .collect(),
        }
    }

    pub fn name_was_read(&self) {
        if self.role == Role::Listed(operations().len() - 1) {
            guard::logged(self.caller, || follow_load_library(Read::LastName));
        }
    }

    pub fn version_was_read(&self) {
        if self.role == Role::Listed(0) {
            guard::logged(self.caller, || follow_load_library(Read::FirstVersion));
        }
    }

    /// Returns null on failure.
    ///
    /// # Safety
    /// The pointers are valid as `createPlugin` requires.
    pub unsafe fn create(
        &self,
        name: *const c_char,
        fields: &[CField],
        build: bool,
    ) -> *mut TrtPlugin {
        TrtPlugin::boxed(self.caller, || {
            // SAFETY: as the caller promises.
            let (name, fields) = unsafe { (raw::layer_name(name), raw::fields(fields)?) };
            let phase = if build { Phase::Build } else { Phase::Runtime };
            let create = if self.role == Role::Legacy { legacy::create } else { Plugin::create };
            Ok(TrtPlugin::new(create(self.operation, &name, &fields, phase)?, self.caller))
        })
    }
}
