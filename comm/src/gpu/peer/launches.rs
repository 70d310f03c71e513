//! The kernels of one call.

use super::PeerBuffers;
use crate::call::header::Packed;
use crate::gpu::launch::Launch;
use crate::gpu::local::add_bias;
use crate::gpu::plan::{Plan, Planner};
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

    /// For some `rows` of the call `whole`, on at most `warps`. Members compare all of the call, and
    /// count it once.
    pub fn of_chunk(
        buffers: &PeerBuffers,
        whole: &CallLayout,
        rows: &CallLayout,
        warps: u32,
        is_first: bool,
    ) -> Result<Self> {
        let planner = Planner { warps: warps.min(buffers.planner.warps), ..buffers.planner };
        // Without the barrier, the next sum would start early, and its blocks would wait where the GEMM
        // was to run.
        let mut this = Self::planned(buffers, rows, &planner.plan(rows), 0)?;
        this.header = Packed::new(whole);
        for launch in this.arrival_barrier.iter_mut().chain([&mut this.main]) {
            launch.route_mut().is_counted |= u16::from(!is_first);
        }
        Ok(this)
    }

    /// There is an arrival barrier if the grid exceeds `waiting_blocks`.
    pub fn waiting_with(
        buffers: &PeerBuffers,
        layout: &CallLayout,
        waiting_blocks: u32,
    ) -> Result<Self> {
        Self::planned(buffers, layout, &buffers.planner.plan(layout), waiting_blocks)
    }

    fn planned(
        buffers: &PeerBuffers,
        layout: &CallLayout,
        main: &Plan,
        waiting_blocks: u32,
    ) -> Result<Self> {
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
