/* Tenancy, card memory, injected faults and the findings log. */
#include "machine.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <unistd.h>

Board *board;

static int folder = -1;
/* A tenant locks its own byte of this file, so its death, however sudden, frees the card. */
static int tenancy = -1;

bool machine_attach(void) {
    if (board) return true;
    const char *path = getenv("ASCEND_EMULATOR_STATE");
    if (!path || (folder = open(path, O_PATH | O_CLOEXEC)) < 0) return false;
    int file = openat(folder, "board", O_RDWR | O_CLOEXEC);
    Board *mapped = mmap(NULL, sizeof(Board), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    if (mapped == MAP_FAILED || mapped->size != sizeof(Board)) return false;
    tenancy = openat(folder, "tenants", O_RDWR | O_CLOEXEC);
    board = mapped;
    return true;
}

void machine_forget_after_fork(void) {
    close(tenancy);
    tenancy = -1;
}

static int open_log(const char *name) {
    return openat(folder, name, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0666);
}

void machine_log(const char *name, const char *line) {
    int log = open_log(name);
    dprintf(log, "%s\n", line);
    close(log);
}

void machine_report(const char *kind, const char *text) {
    if (!machine_attach()) return;
    const char *run = getenv("ASCEND_EMULATOR_RUN");
    int log = open_log("findings");
    dprintf(log, "%s\t%s in process %d: %s\n", run ? run : "", kind, getpid(), text);
    close(log);
}

int machine_lock(const char *name) {
    int lock = openat(folder, name, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    while (flock(lock, LOCK_EX) && errno == EINTR) continue;
    return lock;
}

/* -1 if another holds it. */
int machine_try_lock(const char *name) {
    int lock = openat(folder, name, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (!flock(lock, LOCK_EX | LOCK_NB)) return lock;
    close(lock);
    return -1;
}

void machine_unlock(int lock) {
    flock(lock, LOCK_UN);
    close(lock);
}

static struct flock byte_of(const Tenant *tenant, short type) {
    return (struct flock){.l_type = type, .l_start = tenant - board->tenants, .l_len = 1};
}

static bool is_alive(const Tenant *tenant) {
    struct flock byte = byte_of(tenant, F_WRLCK);
    return tenant->pid && !fcntl(tenancy, F_GETLK, &byte) && byte.l_type != F_UNLCK;
}

/* An Atlas A2 or A3. Plain Ascend910B is of the first generation. */
bool is_second_910(const Chip *chip) {
    return strstr(chip->soc, "910_") || (strstr(chip->soc, "910B") && chip->soc[10]);
}

/* NULL if the chip has all the processes that it takes. */
Tenant *tenant_join(const Chip *chip) {
    int lock = machine_lock("lock");
    int room = is_second_910(chip) ? 63 : 64;
    Tenant *vacant = NULL;
    for (Tenant *tenant = board->tenants; tenant < board->tenants + MOST_TENANTS; tenant++) {
        if (is_alive(tenant)) {
            room -= tenant->chip == chip->physical;
        } else {
            tenant->pid = 0;
            if (!vacant) vacant = tenant;
        }
    }
    if (room <= 0) vacant = NULL;
    if (vacant) {
        *vacant = (Tenant){.pid = getpid(), .chip = chip->physical};
        struct flock byte = byte_of(vacant, F_WRLCK);
        fcntl(tenancy, F_OFD_SETLK, &byte);
    }
    machine_unlock(lock);
    return vacant;
}

void tenant_leave(Tenant *tenant) {
    struct flock byte = byte_of(tenant, F_UNLCK);
    fcntl(tenancy, F_OFD_SETLK, &byte);
}

bool tenant_take(Tenant *tenant, const Chip *chip, int64_t bytes) {
    int lock = machine_lock("lock");
    bool fits = bytes >= 0 && bytes <= chip->total_bytes - chip_used_bytes(chip);
    if (fits) __atomic_add_fetch(&tenant->bytes, bytes, __ATOMIC_SEQ_CST);
    machine_unlock(lock);
    return fits;
}

void tenant_give_back(Tenant *tenant, int64_t bytes) {
    __atomic_sub_fetch(&tenant->bytes, bytes, __ATOMIC_SEQ_CST);
}

int chips_occupied(void) {
    int count = 0;
    for (int i = 0; i < board->chip_count; i++) count += board->chips[i].occupied != 0;
    return count;
}

int64_t chip_used_bytes(const Chip *chip) {
    int64_t used = chip->idle_bytes + chip->foreign_bytes;
    for (const Tenant *tenant = board->tenants; tenant < board->tenants + MOST_TENANTS; tenant++)
        if (tenant->chip == chip->physical && is_alive(tenant)) used += tenant->bytes;
    return used < chip->total_bytes ? used : chip->total_bytes;
}

/* Whether a fault is due. A positive counter is the number still to come. */
bool count_down(int64_t *counter) {
    int64_t left = __atomic_load_n(counter, __ATOMIC_SEQ_CST);
    while (left > 0)
        if (__atomic_compare_exchange_n(counter, &left, left - 1, false, __ATOMIC_SEQ_CST,
                                        __ATOMIC_SEQ_CST))
            return true;
    return left < 0;
}

/* The injected error code, or 0. */
int chip_fault(Chip *chip, Stage stage) {
    bool applies = chip->fault_stage == stage || chip->fault_stage == AT_ALL;
    return applies && count_down(&chip->faults) ? (int)chip->fault_code : 0;
}
