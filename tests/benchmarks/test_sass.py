"""Finding a kernel's inner loop in nvdisasm's listing."""

from benchmarks.sass import inner_loop

LISTING = """
.L_x_0:
        /*0000*/                   LDG.E R0, [R2.64] ;
.L_x_1:
        /*0010*/                   LDSM.16.M88.4 R4, [R0] ;
.L_x_2:
        /*0020*/              @!P1 BRA `(.L_x_2) ;
        /*0030*/               @P2 BRA `(.L_x_4) ;
.L_x_3:
        /*0040*/                   IMMA.16832.S8.S8 R8, R4.ROW, R6.COL, R8 ;
        /*0050*/               @P0 BRA `(.L_x_1) ;
        /*0060*/               @P3 EXIT ;
        /*0070*/               @P0 BRA `(.L_x_0) ;
        /*0080*/                   EXIT ;
.L_x_4:
        /*0090*/                   BRA `(.L_x_3) ;
"""


def test_it_is_the_shortest_that_has_the_instruction():
    assert inner_loop(LISTING, "IMMA") == {"LDSM": 1, "BRA": 3, "IMMA": 1}
    assert inner_loop(LISTING, "LDG").total() == 8
