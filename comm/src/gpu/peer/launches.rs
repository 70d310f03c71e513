//! The kernels of one call.

use super::Links;
use crate::call::header::Packed;
use crate::gpu::launch::Launch;
use crate::gpu::local::add_bias;
use crate::{Call, CallLayout, Operand, Result, Stream};

/// They serve every call of one layout.
pub(super) struct Launches {
    header: Packed,
    /// One warp, which sends only the call's header, and ends once all members have arrived.
    roll_call: Option<Launch>,
    whole: Launch,
}

impl Launches {
    pub fn new(links: &Links, layout: &CallLayout) -> Result<Self> {
        // On a shared GPU, waiting blocks could also keep out the others' GEMMs.
        let is_crowded = layout.desc.fusion.has_gemm && links.shares_gpus;
        Self::waiting_with(links, layout, if is_crowded { 1 } else { links.waiting_blocks })
    }

    /// There is a roll call if the grid exceeds `waiting_blocks`.
    pub fn waiting_with(links: &Links, layout: &CallLayout, waiting_blocks: u32) -> Result<Self> {
        let whole = &links.planner.plan(layout);
        let (mut route, mut roll_call) = (links.route(layout, whole), None);
        if route.members > 1 && whole.grid.blocks * whole.grid.height > waiting_blocks {
            let plan = &links.planner.pieces(0);
            roll_call = Some(Launch::header_only(layout, plan, links.route(layout, plan)));
            route.is_counted = 1;
        }
        Ok(Self {
            header: Packed::new(layout),
            roll_call,
            whole: Launch::new(layout, whole, route)?,
        })
    }

    /// # Safety
    /// `call` must have the layout that these were made for, and an x unless it is empty. This must
    /// run within the lease on the same `links`.
    pub unsafe fn queue(&mut self, links: &Links, call: &Call, stream: Stream) -> Result<()> {
        let mut queue = |launch: &mut Launch| {
            let route = launch.route_mut();
            (route.header, route.signature) = self.header.with(call.id);
            route.token = call.address(Operand::Token);
            // SAFETY: the lease enters the context, and keeps the links, which were sized for their
            // planner.
            unsafe { launch.queue(&links.module, call, stream) }
        };
        self.roll_call.as_mut().map_or(Ok(()), &mut queue)?;
        queue(&mut self.whole)?;
        // SAFETY: as above.
        unsafe { add_bias(&links.module, call, stream) }
    }
}
