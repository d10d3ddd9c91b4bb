# Builds the libraries for other CPUs and with other compilers, and checks them. The root's Makefile calls this.
#
# It needs Debian's g++-aarch64-linux-gnu, qemu-user and clang, and for macOS the compiler of the package ziglang.

ROOT := $(abspath ../..)
B := $(ROOT)/build
ARM_CXX := aarch64-linux-gnu-g++
QEMU := qemu-aarch64 -L /usr/aarch64-linux-gnu
ZIG := python3 -m ziglang
SANITIZE := -fsanitize=address,undefined -fno-sanitize-recover=all

# $(call libraries,folder,settings) builds without warnings.
libraries = $(MAKE) --no-print-directory -C $(ROOT)/custom_ops OUT=$(B)/$(1)/custom_ops.so BUILD=$(B)/$(1) $(2)
SOURCES := $(wildcard *.cpp)
CHECK_FLAGS := -std=c++17 -O1 -DISA=check -Wall -Wextra -Werror -pthread

.PHONY: all arm arm-libraries arm-sanitized threads clang macos
all: arm arm-sanitized threads clang macos

# $(call check,folder,compiler) builds the checking program.
define check
$(B)/$(1)/check: $(SOURCES) $(wildcard *.h $(ROOT)/custom_ops/*.h)
	@mkdir -p $$(@D)
	$(2) $$(CHECK_FLAGS) $(SOURCES) -o $$@ -ldl
endef
$(eval $(call check,arm,$(ARM_CXX)))
$(eval $(call check,arm-sanitized,$(ARM_CXX) $$(SANITIZE)))
$(eval $(call check,threads,$(CXX) -fsanitize=thread))

arm-libraries:
	+$(call libraries,arm,CXX=$(ARM_CXX) EXTRA=-Werror)

# A Raspberry Pi 4, a Graviton 2, and a CPU with every extension.
arm: arm-libraries $(B)/arm/check
	$(QEMU) -cpu cortex-a72 $(B)/arm/check $(B)/arm $(B)/arm neon
	$(QEMU) -cpu neoverse-n1 $(B)/arm/check $(B)/arm $(B)/arm neon sdot
	$(QEMU) -cpu max,pauth=off $(B)/arm/check $(B)/arm $(B)/arm neon smmla bfmmla sdot

arm-sanitized: arm-libraries $(B)/arm-sanitized/check
	+$(call libraries,arm-sanitized,CXX=$(ARM_CXX) ISAS=neon OPTIMISE=-O0 EXTRA="$(SANITIZE)")
	ASAN_OPTIONS=detect_leaks=0 $(QEMU) -cpu max,pauth=off $(B)/arm-sanitized/check $(B)/arm-sanitized $(B)/arm neon smmla bfmmla sdot

# ThreadSanitizer cannot follow the address layouts of newer kernels, so setarch asks for the fixed one.
threads: $(B)/threads/check
	+$(call libraries,threads,engine ISAS=portable OPTIMISE=-O1 EXTRA=-fsanitize=thread)
	TSAN_OPTIONS=halt_on_error=1 setarch -R $(B)/threads/check $(B)/threads

clang:
	+$(call libraries,clang,CXX=clang++ OPTIMISE=-O1 EXTRA=-Werror)

macos:
	+$(call libraries,macos,CXX="$(ZIG) c++ -target aarch64-macos" OPTIMISE=-O0 EXTRA=-Werror)
