# docs/development.md describes these targets. The lab's need root.

IMAGE ?= hostlane:$(shell sed -n 's/^appVersion: "\(.*\)"/\1/p' $(CHART)/Chart.yaml)
DOCKER ?= docker
CHART := deploy/helm/hostlane
LAB := tests/e2e/lab
TARGET := $(or $(CARGO_TARGET_DIR),target)
export HOSTLANE_PROFILE ?= release
test test-unit test-e2e test-lab-faults test-families test-upgrade test-operations test-addon test-conformance test-kernel test-rootless e2e-kind: HOSTLANE_PROFILE := quick
# One selection of packages everywhere, so that dependencies are compiled once for each profile.
WORKSPACE = --locked --profile $(HOSTLANE_PROFILE) --workspace
# Runs a command with the tools that scripts/setup installed.
TOOLS := scripts/with-tools
# Downloads overlap with compiling. Cargo is not told of make's job slots: it would keep to them.
TOGETHER := $(MAKE) --no-print-directory -j 4
CARGO := MAKEFLAGS= cargo
# TARGETARCH, amd64 or arm64, cross-compiles.
CPU := $(filter-out $(shell uname -m),$(subst amd64,x86_64,$(subst arm64,aarch64,$(TARGETARCH))))
CROSS := $(if $(CPU),--target $(CPU)-unknown-linux-gnu --config 'target.$(CPU)-unknown-linux-gnu.linker="$(CPU)-linux-gnu-gcc"')

# $(call suite,NAME,FLAGS): compiles a suite of tests/e2e, and runs it on a lab of the same name.
suite = $(CARGO) test $(WORKSPACE) --test $(1) --no-run && \
	MAKEFLAGS= LAB_NAME=$${LAB_NAME:-$(1)} $(LAB)/with cargo test $(WORKSPACE) --offline --test $(1) -- $(2) $(ARGS)

RDMA_LAB := LAB_VMS='node1 node2' LAB_KERNEL=sid LAB_PROXY=nftables LAB_IMAGES=rdma \
	LAB_HELM_ARGS='--set rdma.namespaces={rdma},rdma.maxObjects=256,metrics.tokenSecret=scraper'

# For a base that enforces no NetworkPolicy.
UNENFORCED := $(addprefix --skip ,truth_table:: policy_is_judged denies_it an_enforced)

.PHONY: help build payload packages lab-tools lab-runtime lab-ready lab-up lab-reload lab-down \
	demo bench bench-addon test test-unit test-e2e test-lab-faults test-families test-upgrade test-apps test-endurance test-operations test-addon test-conformance test-vm test-encryption test-rdma bench-rdma test-rootless bench-rootless test-arm64 test-kernel \
	fuzz e2e-kind lint manifests image chart

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / { printf "  make %-16s %s\n", $$1, $$2 }' Makefile

build: BINS := --bins ## Compile the programs and the shim
payload: BINS := $(addprefix --bin hostlane-,router controller cni keeper launch) ## Compile only what the image holds
build payload:
	@scripts/setup build
	$(CARGO) build $(WORKSPACE) $(BINS) $(CROSS)
	$(CARGO) build --locked --profile freestanding --package hostlane-shim $(CROSS)

demo: lab-ready ## Compare host network, overlay and lane on a two-node cluster
	@LAB_NAME=$${LAB_NAME:-demo} $(LAB)/with $(TARGET)/$(HOSTLANE_PROFILE)/hostlane-bench demo

bench: lab-ready ## Run the full benchmarks; ARGS go to hostlane-bench
	@$(LAB)/images/build apps >/dev/null
	@$(TOOLS) go -C benches/go mod download
	@LAB_NAME=$${LAB_NAME:-bench} $(LAB)/with $(TARGET)/$(HOSTLANE_PROFILE)/hostlane-bench run $(ARGS)
	@$(if $(filter-out -%,$(ARGS)),,$(MAKE) --no-print-directory bench-addon bench-rootless)

bench-addon: lab-ready ## Compare the lane with a VXLAN base alone
	@LAB_NAME=$${LAB_NAME:-bench} LAB_CNI=vxlan LAB_ADDON=true $(LAB)/with \
		$(TARGET)/$(HOSTLANE_PROFILE)/hostlane-bench run addon --out $(TARGET)/bench/addon $(ARGS)

bench-rdma: lab-ready ## Compare pods' RDMA with the nodes' own, under QEMU
	@$(LAB)/images/build rdma >/dev/null
	@LAB_NAME=$${LAB_NAME:-bench} $(RDMA_LAB) $(LAB)/with $(TARGET)/$(HOSTLANE_PROFILE)/hostlane-bench rdma

bench-rootless: build packages ## Compare hostlane-rootless with the host, bypass4netns, slirp4netns and pasta
	@scripts/setup bypass4netns
	@$(TOOLS) $(TARGET)/$(HOSTLANE_PROFILE)/hostlane-bench rootless

test: lab-ready test-unit ## Run the unit, namespace and end-to-end tests
	@$(MAKE) --no-print-directory test-e2e ARGS='--skip lab::'
	@$(TOGETHER) --output-sync test-lab-faults test-families

# These mostly wait, so they share the machine with the labs of test-families.
test-lab-faults:
	export LAB_NAME=faults; $(call suite,e2e,--test-threads 4 lab::)

test-unit: build packages ## Run the tests that need no cluster
	@scripts/setup cnitool
	MAKEFLAGS= $(TOOLS) cargo test $(WORKSPACE)

test-e2e: lab-ready ## Run the end-to-end tests on a lab of their own; ARGS select tests
	@scripts/setup cnitool
	$(call suite,e2e,--test-threads 4)

test-families: lab-ready ## Run the address-family tests on IPv6 and dual-stack labs
	export LAB_FAMILY=ipv6; $(call suite,e2e,families::)
	export LAB_FAMILY=dual LAB_PROXY=nftables; $(call suite,e2e,families::)
	export LAB_FAMILY=dual LAB_NODE_FAMILY=ipv4; $(call suite,e2e,families::)

test-upgrade: lab-ready ## Upgrade the released version to the working tree, under live traffic
	MAKEFLAGS= LAB_CNI=none tests/e2e/upgrade-images sh -c '$(call suite,upgrade,--nocapture)'

test-apps: lab-ready ## Run real applications and CPython's socket tests
	@$(LAB)/images/build apps >/dev/null
	$(CARGO) build $(WORKSPACE) --example grpc-load
	export LAB_IMAGES=apps; $(call suite,apps,--test-threads 2)

test-endurance: lab-ready ## Run the churn, restart and soak tests at full length
	$(call suite,endurance)

test-operations: lab-ready ## Run faults, rollouts and a rotation of the authority under a real Prometheus
	@scripts/setup prometheus tshark
	$(call suite,operations,--test-threads 1)

test-addon: lab-ready ## Run hostlane as an add-on to three other pod networks
	export LAB_ADDON=true LAB_CNI=ptp; $(call suite,addon,--test-threads 4 $(UNENFORCED))
	export LAB_ADDON=true LAB_CNI=vxlan; $(call suite,addon,--test-threads 4 $(UNENFORCED))
	export LAB_ADDON=true LAB_CNI=kube-router; $(call suite,addon,--test-threads 4 --skip unenforced)

test-conformance: lab-ready ## Run the upstream suite of ClusterNetworkPolicy, on the lane and off it
	@scripts/setup conformance
	@$(LAB)/images/build agnhost >/dev/null
	@$(TOGETHER) --output-sync conformance-on-lane conformance-on-overlay

# These mostly wait for denials, so they run side by side.
conformance-on-%:
	export LAB_NAME=$* LAB_IMAGES=agnhost LAB_HELM_ARGS='--set defaultMode=$*'; $(call suite,conformance,--nocapture)

test-vm: lab-ready ## Run the main tests beside a Debian node under QEMU, on the oldest kernel and the newest
	export LAB_VMS=node2 LAB_KERNEL=bookworm; $(call suite,vm,--test-threads 1)
	export LAB_VMS=node2 LAB_KERNEL=sid LAB_PROXY=nftables; $(call suite,vm,--test-threads 1)
	@$(MAKE) --no-print-directory test-encryption

test-encryption: lab-ready ## Run the tests of WireGuard on two Debian nodes under QEMU
	export LAB_VMS='node1 node2' LAB_HELM_ARGS='--set encryption.enabled=true'; $(call suite,encryption,--test-threads 1)

test-rdma: lab-ready ## Run verbs programs in pods, on two Debian nodes under QEMU
	@$(LAB)/images/build rdma >/dev/null
	export $(RDMA_LAB); $(call suite,rdma,--test-threads 1)

test-rootless: build packages ## Run hostlane-rootless under Podman and runc, as an ordinary user
	@$(LAB)/images/build rootless >/dev/null
	MAKEFLAGS= $(TOOLS) cargo test $(WORKSPACE) --test rootless -- --test-threads 2 $(ARGS)

test-arm64: lab-ready ## Run the socket cases on an arm64 node under QEMU
	$(MAKE) --no-print-directory payload TARGETARCH=arm64
	export LAB_VMS=node1 LAB_VM_ARCH=arm64; $(call suite,e2e,--test-threads 1 sockets::every_case sockets::the_shim)

test-kernel: packages ## Run the tests of the guard, the shortcut and encryption on Linux 6.1, under QEMU
	$(CARGO) test $(WORKSPACE) --no-run --message-format json-render-diagnostics >$(TARGET)/tests.json
	$(LAB)/vm/run sh -ec 'for test; do "$$test"; done' - $$(jq -r \
		'select(.profile.test and (.package_id | test("hostlane-(ebpf|kernel)"))) | .executable' $(TARGET)/tests.json)
	$(LAB)/vm/run $$(jq -r 'select(.target.name == "network") | .executable' $(TARGET)/tests.json) \
		--include-ignored --skip other_family shortcut:: encryption::

fuzz: packages ## Fuzz each parser for ten minutes
	MAKEFLAGS= tests/fuzz/run 600 $(ARGS)

lab-up: lab-ready ## Start the lab and install hostlane
	@$(LAB)/up

lab-reload: build ## Rebuild hostlane and replace it in the running lab
	@$(LAB)/install

lab-down: ## Remove the lab
	@$(LAB)/down

lab-ready: packages
	@$(TOGETHER) lab-tools lab-runtime build

packages:
	@scripts/setup build system

lab-tools:
	@scripts/setup kubernetes helm
	@$(LAB)/images/build toolbox >/dev/null

lab-runtime:
	@scripts/setup runtime

e2e-kind: packages ## Run the end-to-end tests on a three-node kind cluster; ARGS select tests
	@$(TOGETHER) lab-tools build
	@scripts/setup kind
	$(CARGO) test $(WORKSPACE) --test e2e --no-run
	MAKEFLAGS= tests/e2e/kind/with cargo test $(WORKSPACE) --offline --test e2e -- \
		--test-threads 4 --skip lab:: $(ARGS)

lint: ## Check formatting, lints, the chart and the rendered manifests
	@scripts/setup build helm lint
	@MAKEFLAGS= scripts/lint

manifests: ## Render the chart as plain manifests
	@scripts/setup helm
	@scripts/render-manifests .

image: ## Build the container image with Docker, named IMAGE, for TARGETARCH
	$(DOCKER) build --tag $(IMAGE) $(TARGETARCH:%=--platform linux/%) $(ARGS) .

chart: ## Package the chart into dist/
	@scripts/setup helm
	$(TOOLS) helm package $(CHART) --destination dist
