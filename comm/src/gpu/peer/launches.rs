//! The kernels of one call.

use super::PeerBuffers;
use crate::call::header::Packed;
use crate::gpu::launch::Launch;
use crate::gpu::local::add_bias;
use crate::{Call, CallLayout, Operand, Result, Stream};

/// They serve every call of one layout.
pub(super) struct Launches {
    header: Packed,
    /// One warp, which sends only the call's header, and ends once all members have arrived.
    arrival_barrier: Option<Launch>,
    main: Launch,
}

impl Launches {
    pub fn new(buffers: &PeerBuffers, layout: &CallLayout) -> Result<Self> {
        // On a shared GPU, waiting blocks could also keep out the others' GEMMs.
        let is_crowded = layout.desc.fusion.has_gemm && buffers.shares_gpus;
        Self::waiting_with(buffers, layout, if is_crowded { 1 } else { buffers.waiting_blocks })
    }

    /// There is an arrival barrier if the grid exceeds `waiting_blocks`.
    pub fn waiting_with(
        buffers: &PeerBuffers,
        layout: &CallLayout,
        waiting_blocks: u32,
    ) -> Result<Self> {
        let main = &buffers.planner.plan(layout);
        let (mut route, mut arrival_barrier) = (buffers.route(layout, main), None);
        if route.members > 1 && main.grid.blocks * main.grid.height > waiting_blocks {
            let plan = &buffers.planner.pieces(0);
            arrival_barrier = Some(Launch::header_only(layout, plan, buffers.route(layout, plan)));
            route.is_counted = 1;
        }
        Ok(Self {
            header: Packed::new(layout),
            arrival_barrier,
            main: Launch::new(layout, main, route)?,
        })
    }

    /// # Safety
    /// `call` must have the layout that these were made for, and an x unless it is empty. This must
    /// run within the `KeepAlive` of the same `buffers`.
    pub unsafe fn queue(
        &mut self,
        buffers: &PeerBuffers,
        call: &Call,
        stream: Stream,
    ) -> Result<()> {
        let mut queue = |launch: &mut Launch| {
            let route = launch.route_mut();
            (route.header, route.header_hash) = self.header.with(call.id);
            route.token = call.address(Operand::Token);
            // SAFETY: the `KeepAlive` enters the context, and keeps the buffers, which were sized for their
            // planner.
            unsafe { launch.queue(&buffers.module, call, stream) }
        };
        self.arrival_barrier.as_mut().map_or(Ok(()), &mut queue)?;
        queue(&mut self.main)?;
        // SAFETY: as above.
        unsafe { add_bias(&buffers.module, call, stream) }
    }
}
