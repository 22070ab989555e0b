//! The source ports of lane connections. Pod and node pick ports independently, so the guard shows the
//! node's shifted below those that a pod starts with. A server then never sees one peer address twice.

use std::ops::RangeInclusive;

use hostlane_kernel::socket::{IP_LOCAL_PORT_RANGE, set_option};
use rustix::net::{AddressFamily, SocketType, socket};

const SHOWN: RangeInclusive<u16> = 1024..=32767;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SourcePorts {
    pub shift: u16,
    /// A value for [`IP_LOCAL_PORT_RANGE`], if the node's own range is too wide to be shifted.
    pub narrowed: u32,
}

impl SourcePorts {
    pub fn of_node() -> Result<Self, String> {
        let ports = crate::sysctl::ephemeral_ports().map_or_else(Self::default, Self::within);
        let narrow = || {
            set_option(
                socket(AddressFamily::INET, SocketType::STREAM, None)?,
                0,
                IP_LOCAL_PORT_RANGE,
                ports.narrowed,
            )
        };
        if ports.narrowed != 0 && narrow().is_err_and(|error| error.raw_os_error() == Some(libc::ENOPROTOOPT))
        {
            return Err(format!(
                "net.ipv4.ip_local_port_range has over {} ports, which needs Linux 6.3",
                SHOWN.len()
            ));
        }
        Ok(ports)
    }

    fn within(range: RangeInclusive<u16>) -> Self {
        let shift = range.start().saturating_sub(*SHOWN.start());
        let last = SHOWN.end().saturating_add(shift);
        Self { shift, narrowed: if last < *range.end() { u32::from(last) << 16 } else { 0 } }
    }
}
