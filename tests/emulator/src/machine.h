/* The emulated host, shared by its processes through the state folder.
 * ascend/machine.py mirrors these structures. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

enum { MOST_CHIPS = 64, MOST_TENANTS = 1024, MB = 1 << 20, SECOND_NS = 1000000000 };

typedef enum { AT_EXECUTE, AT_OPEN, AT_LOAD, AT_MALLOC, AT_COPY, AT_ALL, AT_JOIN, AT_REDUCE } Stage;

typedef struct {
    char name[32], soc[32];
    int64_t physical, card, chip, chips_a_card, has_hbm, total_bytes, idle_bytes;
    /* Faults. `faults` and `hangs` count down, unless they are negative. */
    int64_t foreign_bytes, health, occupied, fault_code, fault_stage, faults, hangs, slow_ns;
    int64_t executions, rows, loads, busy_ns, free_at_ns, recent_busy_ns, recent_at_ns;
    int64_t uploaded_bytes, downloaded_bytes, all_reduces;
} Chip;

/* One process's hold on one chip. */
typedef struct {
    int64_t pid, chip, bytes;
} Tenant;

typedef struct {
    int64_t size, chip_count, holds, hold_batch_ns, hold_row_ns, dcmi_hangs, smi_hangs, poisoned;
    double poison;
    Chip chips[MOST_CHIPS]; /* in logical order */
    Tenant tenants[MOST_TENANTS];
} Board;

extern Board *board;

bool machine_attach(void);
void machine_forget_after_fork(void);
void machine_log(const char *name, const char *line);
void machine_report(const char *kind, const char *text);
int machine_lock(const char *name);
int machine_try_lock(const char *name);
void machine_unlock(int lock);

Tenant *tenant_join(const Chip *chip);
void tenant_leave(Tenant *tenant);
bool tenant_take(Tenant *tenant, const Chip *chip, int64_t bytes);
void tenant_give_back(Tenant *tenant, int64_t bytes);

bool is_second_910(const Chip *chip);
int chips_occupied(void);
int64_t chip_used_bytes(const Chip *chip);
int chip_fault(Chip *chip, Stage stage);
bool count_down(int64_t *counter);

/* timing.c */
int64_t now_ns(void);
_Noreturn void hang(void);
void chip_hold(Chip *chip, int64_t ns);
void chip_was_busy(Chip *chip, int64_t ns);
unsigned chip_load_percent(const Chip *chip);
