// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
//
// The guard: what makes a host socket safe in a pod's hands. Each header holds one duty.

#include "admit.h"
#include "boundary.h"
#include "dial.h"
#include "lifecycle.h"
#include "names.h"
#include "options.h"

// The kernel offers some helpers only under the GPL, so this directory is offered under either licence.
char LICENSE[] SEC("license") = "GPL";
