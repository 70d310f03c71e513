//! What crosses a socket. A frame is a 32-bit little-endian length, a [`Message`], then a payload.
//!
//! The handshake and [`Greeting`] must keep their encoding, so that any two versions can tell
//! each other that they differ.

#![forbid(unsafe_code)]

use std::net::SocketAddr;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::failure::Departure;
use crate::{Error, ErrorKind, Header, Result};

pub(super) const PREFIX_BYTES: usize = 4;
/// The longest frame on a pending connection.
pub(super) const MAX_HANDSHAKE_BYTES: usize = 4 << 10;
/// The longest frame from a member.
pub(super) const MAX_FRAME_BYTES: usize = 1 << 20;

pub(super) type Nonce = [u8; 16];
/// Stands for one channel of one world of one job.
pub(super) type BootstrapId = [u8; 16];

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Message {
    /// Opens a handshake, from both sides.
    Challenge(Nonce),
    /// Signs both challenges and the payload with the secret.
    Proof([u8; 32]),
    /// The proof was wrong.
    Denied,
    /// The last message on a connection.
    Leaving(Departure),
    /// From the directory: where a rank listens.
    Address(u32, SocketAddr),
    /// From the directory: another process has registered this rank.
    Taken,
    /// A step of setting up, with its value as the payload.
    Setup,
    /// A step of a call on the host transport, with tensor data as the payload.
    Data(Header),
    /// From a watcher: its member has been waiting for a while, or no longer is.
    Waiting(Option<Waiting>),
}

/// Where a member waits.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Waiting {
    /// In the call with this number and header.
    OnGpu(u64, Box<Header>),
    /// While it queues a call.
    OnHost,
}

/// How members introduce themselves to each other.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Greeting {
    pub meeting: BootstrapId,
    pub rank: u32,
    /// Named values that must be equal on all members.
    pub config_checks: Vec<(String, String)>,
}

/// How a member introduces itself to the directory.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Registration {
    pub meeting: BootstrapId,
    pub rank: u32,
    pub port: u16,
}

pub(crate) struct Frame {
    pub message: Message,
    bytes: Vec<u8>,
    payload_start: usize,
}

impl Frame {
    /// Parses a whole frame.
    pub(super) fn parse(bytes: Vec<u8>) -> Option<Self> {
        let (message, payload) = postcard::take_from_bytes(bytes.get(PREFIX_BYTES..)?).ok()?;
        Some(Self { message, payload_start: bytes.len() - payload.len(), bytes })
    }

    pub fn payload(&self) -> &[u8] {
        &self.bytes[self.payload_start..]
    }
}

/// How long the frame that starts with `bytes` is, as far as they tell. `None` if over `limit`.
pub(super) fn frame_length(bytes: &[u8], limit: usize) -> Option<usize> {
    let body = bytes.first_chunk().map_or(0, |prefix| u32::from_le_bytes(*prefix) as usize);
    (body <= limit).then(|| PREFIX_BYTES + body)
}

pub(super) fn append_frame(out: &mut Vec<u8>, message: &Message, payload: &[u8]) {
    let message = encode(message).expect("every message can be encoded");
    out.extend(((message.len() + payload.len()) as u32).to_le_bytes());
    out.extend(message);
    out.extend_from_slice(payload);
}

pub(super) fn encode(value: &impl Serialize) -> Result<Vec<u8>> {
    postcard::to_allocvec(value)
        .map_err(|error| Error::new(ErrorKind::Internal, format!("cannot encode a value: {error}")))
}

pub(super) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    postcard::take_from_bytes(bytes).ok().filter(|(_, rest)| rest.is_empty()).map(|(v, _)| v)
}

/// Runs every parser on `bytes`, and panics if what was parsed does not survive a round trip.
pub fn fuzz_message(bytes: &[u8]) {
    fn round_trip<T: Serialize + DeserializeOwned + PartialEq>(bytes: &[u8]) {
        if let Some(value) = decode::<T>(bytes) {
            assert!(encode(&value).ok().and_then(|bytes| decode(&bytes)) == Some(value));
        }
    }
    round_trip::<Greeting>(bytes);
    round_trip::<Registration>(bytes);
    let whole = frame_length(bytes, MAX_FRAME_BYTES).and_then(|length| bytes.get(..length));
    if let Some(frame) = whole.and_then(|whole| Frame::parse(whole.to_vec())) {
        let mut bytes = Vec::new();
        append_frame(&mut bytes, &frame.message, frame.payload());
        let again = Frame::parse(bytes).expect("a frame that we wrote parses");
        assert_eq!((&again.message, again.payload()), (&frame.message, frame.payload()));
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::sample::Index;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::{CallDesc, CallId, Collective, DataType, Shape};

    fn messages() -> impl Strategy<Value = Message> {
        let header = |(ranks, tag, dims): (_, _, [u16; 3])| {
            let shape = Shape::new(&dims.map(i64::from)).unwrap();
            let desc = CallDesc::plain(Collective::Broadcast(tag), DataType::Bf16, shape);
            Message::Data(Header::new(&desc, CallId { tag, model: !tag }, ranks))
        };
        prop_oneof![
            any::<Nonce>().prop_map(Message::Challenge),
            any::<[u8; 32]>().prop_map(Message::Proof),
            any::<String>().prop_map(|cause| Message::Leaving(Departure::Failed(cause))),
            any::<(u32, std::net::IpAddr, u16)>()
                .prop_map(|(rank, ip, port)| Message::Address(rank, (ip, port).into())),
            any::<(Vec<u32>, u32, [u16; 3])>().prop_map(header),
        ]
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 5000,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn frames_come_back_as_sent(message in messages(), payload: Vec<u8>) {
            let mut bytes = Vec::new();
            append_frame(&mut bytes, &message, &payload);
            prop_assert_eq!(frame_length(&bytes, MAX_FRAME_BYTES), Some(bytes.len()));
            prop_assert_eq!(frame_length(&bytes, bytes.len() - PREFIX_BYTES - 1), None);
            let frame = Frame::parse(bytes).unwrap();
            prop_assert_eq!((&frame.message, frame.payload()), (&message, &payload[..]));
        }

        #[test]
        fn damaged_frames_are_refused_or_stay_consistent(
            message in messages(),
            damage in vec(any::<(Index, u8)>(), 1..4),
        ) {
            let mut bytes = Vec::new();
            append_frame(&mut bytes, &message, &[]);
            prop_assert!(Frame::parse(bytes[..damage[0].0.index(bytes.len())].to_vec()).is_none());
            for (place, byte) in damage {
                *place.get_mut(&mut bytes) = byte;
            }
            fuzz_message(&bytes);
            fuzz_message(&bytes[PREFIX_BYTES..]);
        }
    }
}
