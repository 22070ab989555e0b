//! Unconnected host sockets, which wait in a queue that all of a pod's processes share. Each message is
//! received once, so no two threads or processes get the same socket.

use hostlane_wire::keeper::{Request, spare};

use crate::hidden::Hidden;
use crate::node::{self, Answer};
use crate::sys::{self, Errno, Fd, Owned};
use crate::time::{Backoff, Deadline};

const REFILL_TIMEOUT: u64 = 100;

/// For `AF_INET`, then `AF_INET6`.
static QUEUES: [Hidden; 2] = [const { Hidden::new() }; 2];
static KEEPER_FAILED: Backoff = Backoff::new();

enum Trouble {
    /// The keeper that filled the queue has gone.
    Closed,
    Stalled,
}

pub fn take(ipv6: bool) -> Option<Owned> {
    if KEEPER_FAILED.is_active() {
        return None;
    }
    let kept = &QUEUES[usize::from(ipv6)];
    let result = match kept.get().map(pop) {
        Some(Err(Trouble::Closed)) | None => pop_from_new_queue(kept, ipv6),
        Some(result) => result,
    };
    result.unwrap_or_else(|_| {
        KEEPER_FAILED.start();
        None
    })
}

fn pop_from_new_queue(kept: &Hidden, ipv6: bool) -> Result<Option<Owned>, Trouble> {
    if kept.get().is_some_and(is_closed)
        && let Some(closed) = kept.take()
    {
        closed.close();
    }
    let Some(Answer::Yes(Some(queue))) = node::ask_keeper(Request::Queue { ipv6 }) else {
        return Err(Trouble::Closed);
    };
    kept.keep(*queue);
    pop(*queue)
}

fn is_closed(queue: Fd) -> bool {
    sys::poll([queue], 0).is_ok_and(|[events]| events & libc::POLLHUP != 0)
}

/// `None` if the pod is at its limit of sockets, or the process at its limit of descriptors.
fn pop(queue: Fd) -> Result<Option<Owned>, Trouble> {
    let ask_for_more = || queue.send(&[0], None);
    let mut deadline = None;
    loop {
        let mut kind = [spare::PLAIN];
        match queue.receive(&mut kind) {
            Ok((1.., socket)) => {
                if kind == [spare::REFILL] {
                    let _ = ask_for_more();
                }
                return Ok(socket);
            }
            Err(Errno(libc::EAGAIN)) => {
                let _ = ask_for_more();
                let deadline = deadline.get_or_insert_with(|| Deadline::after(REFILL_TIMEOUT));
                deadline.wait_for(queue).ok_or(Trouble::Stalled)?;
            }
            _ => return Err(Trouble::Closed),
        }
    }
}
